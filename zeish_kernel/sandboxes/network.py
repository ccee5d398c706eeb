"""Changing the network policy of a sandbox that runs."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Any

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.network.policy import Policy
from zeish_kernel.sandboxes.box import Box
from zeish_kernel.sandboxes.host import Host, handles
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.settings import Settings


async def settle(host: Host, box: Box, origin: Origin, **settings: Any) -> None:
    """Give a running sandbox other settings, which its pauses then keep."""
    runtime = box.live.runtime
    async with box.recording:
        host.box(box.info.sandbox_id)  # it may have been killed meanwhile
        if box.last_pause:  # first, so that going back to it never opens what has been closed
            box.last_pause = replace(box.last_pause, origin=origin)
            await host.store.call(host.paused.put, box.last_pause)
        box.origin = origin
    # The sandboxes that were forked from it share the old settings, and keep them.
    runtime.settings = Settings(**{**runtime.settings.trait_values(), **settings})


async def _apply(host: Host, box: Box, origin: Origin, network: tuple[str, ...]) -> None:
    policy = Policy.parse(network)
    await settle(host, box, origin, network=network)
    await asyncio.gather(*(one.change(policy) for one in box.session.runtime.networks))


@handles(ops.UpdateNetwork)
async def update(host: Host, operation: ops.UpdateNetwork) -> r.Done:
    box = host.box(operation.sandbox_id)
    async with box.changing:
        given = {name: value for name, value in box.origin.settings.items() if name != "network"}
        if operation.network is not None:
            given["network"] = operation.network
        origin = replace(box.origin, settings=given)
        network = host.settings(origin).network
        await to_the_end(_apply(host, box, origin, network))
        box.log.add("state", f"Its network is now: {', '.join(network)}.")
    return r.Done()
