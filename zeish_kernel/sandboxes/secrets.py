"""Replacing and withdrawing a sandbox's secrets, and giving them again to one that was paused."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException, MissingSecretException
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.kernel import origins
from zeish_kernel.sandboxes import network
from zeish_kernel.sandboxes.box import Box
from zeish_kernel.sandboxes.host import Host, handles
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.sandboxes.paused import Paused
from zeish_kernel.settings import Settings, secrets
from zeish_kernel.settings.secrets import Secret
from zeish_kernel.settings.sources import ValuesMissing


def _changed(origin: Origin, present: tuple[Secret, ...], changes: Mapping[str, Any]) -> Origin:
    try:
        return replace(origin, settings={**origin.settings, "secrets": secrets.changed(present, changes)})
    except ValueError as error:
        raise InvalidArgumentException("`secrets` can't be used", str(error)) from None


def to_wake(host: Host, record: Paused, changes: Mapping[str, Any]) -> Origin:
    """Its record has no value. The process that paused it still has them."""
    origin, sandbox_id = record.origin, record.info.sandbox_id
    if "secrets" not in origin.settings and not changes:
        return origin
    stored = secrets.read(origin.settings["secrets"]) if "secrets" in origin.settings else None
    present = host.settings(origin).secrets if stored is None else stored
    paused_at, remembered = host.paused_secrets.get(sandbox_id, (None, ()))
    origin = _changed(origin, remembered if paused_at == record.paused_at else present, changes)
    given = origin.settings["secrets"]
    names: Sequence[str] = [
        one.name for one in given if not one.value and (one.is_given or not host.trusts_caller)
    ]
    try:
        if not names:
            host.settings(origin)
    except ValuesMissing as missing:
        names = missing.names
    if names:
        raise MissingSecretException(
            f"Sandbox {sandbox_id} needs the value of {', '.join(names)} again, as a pause stores none",
            f'connect to it with `secrets={{"{names[0]}": value}}`, or with None to go on without it',
        )
    return origin


async def _apply(host: Host, box: Box, origin: Origin) -> None:
    runtime = box.live.runtime
    chosen = Settings(envs=runtime.settings.envs, secrets=host.settings(origin).secrets)
    chosen.mask_envs()
    origin.take_secrets(chosen)
    box.log.hide(secret.credential for secret in chosen.secrets)
    before = runtime.guest_env()
    await network.settle(host, box, origin, secrets=chosen.secrets, envs=chosen.envs)
    await asyncio.gather(*(one.follow_secrets() for one in runtime.networks))
    if runtime.guest_env() != before:
        await box.machine.call("variables", {"env": await origins.variables(box.machine)})
        box.greeted = dict.fromkeys(box.greeted, "other variables")


@handles(ops.UpdateSecrets)
async def update(host: Host, operation: ops.UpdateSecrets) -> r.Done:
    box = host.box(operation.sandbox_id)
    async with box.changing:
        present, changes = box.live.runtime.settings.secrets, operation.secrets
        if operation.replace_rules:
            changes = {**{one.name: None for one in present if one.header}, **changes}
        await to_the_end(_apply(host, box, _changed(box.origin, present, changes)))
        for name, change in changes.items():
            box.log.add("state", f"The secret {name} was {'withdrawn' if change is None else 'set'}.")
    return r.Done()
