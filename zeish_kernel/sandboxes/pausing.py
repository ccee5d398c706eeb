"""Pausing sandboxes, waking them, and killing them in either state."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import SandboxException
from zeish_kernel.api.local import PauseBusy, WakeSandbox
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.sandboxes import lifecycle, secrets, snapshots
from zeish_kernel.sandboxes.box import Box
from zeish_kernel.sandboxes.host import Host, handles
from zeish_kernel.sandboxes.paused import Paused
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref


@handles(ops.PauseSandbox, PauseBusy)
async def pause(host: Host, operation: ops.PauseSandbox) -> r.Done:
    if host.paused.get(operation.sandbox_id):
        return r.Done(False)
    box = host.box(operation.sandbox_id)

    async def commit(save: Callable[[Ref], Awaitable[object]]) -> None:
        async with box.changing:
            await _save(host, box, operation.keep_memory is not False, save)

    await box.live.pause(commit, busy=isinstance(operation, PauseBusy))
    await host.remove(box)
    return r.Done()


async def _save(host: Host, box: Box, keep_memory: bool, save: Callable[[Ref], Awaitable[object]]) -> None:
    """A failure leaves it running, with the snapshot of its last pause."""
    store, session, sandbox_id = host.store, box.live, box.info.sandbox_id
    await box.log_traffic()
    record = snapshots.draft_record(host, box, "It was paused.", asked=not host.stopping)
    record.keeps_memory = keep_memory
    box.info.state = r.SandboxState.PAUSED  # what reached the machine from now on would be lost
    try:
        await save(record.ref)
        await store.call(host.paused.sync_snapshots)
        async with box.recording:
            host.box(sandbox_id)  # it may have been killed meanwhile
            await store.call(host.paused.put, record)
            del host.boxes[sandbox_id]
            if held := session.runtime.settings.secrets:
                host.paused_secrets[sandbox_id] = record.paused_at, held
    except BaseException:
        box.info.state = r.SandboxState.STOPPED if session.ended else r.SandboxState.RUNNING
        await store.call(names.drop, store, record.ref)
        raise
    host.tasks.spawn(host.remove(box))


@handles(ops.ResumeSandbox)
async def resume(host: Host, operation: ops.ResumeSandbox) -> r.SandboxInfo:
    info = await wake(host, operation)
    if box := host.boxes.get(operation.sandbox_id):
        box.has_to_tell = False
    return info


@handles(WakeSandbox)
async def wake(host: Host, operation: ops.ResumeSandbox) -> r.SandboxInfo:
    sandbox_id = operation.sandbox_id
    if box := host.boxes.get(sandbox_id):
        async with box.changing:  # a pause may be under way
            if host.boxes.get(sandbox_id) is box and box.session.ended and box.last_pause:
                await _revive(host, box, box.last_pause)
    if sandbox_id not in host.boxes:
        async with host.turn(sandbox_id):
            if paused := host.paused.get(sandbox_id):
                with host.room_for(1, paused.info.memory_mb << 20), host.paused.taking(sandbox_id) as record:
                    record = replace(record, origin=host.still_allowed(record.origin))
                    record = replace(record, origin=secrets.to_wake(host, record, operation.secrets))
                    return await _wake(host, record, operation.timeout)
    box = host.box(sandbox_id)
    if operation.secrets:
        await secrets.update(host, ops.UpdateSecrets(sandbox_id=sandbox_id, secrets=operation.secrets))
    timeout, end = operation.timeout, box.info.end_at
    if timeout is not None and end and (not timeout or timeout > (end - datetime.now(UTC)).total_seconds()):
        host.set_lifetime(box, timeout)
    return replace(box.info)


async def _snapshot(host: Host, record: Paused) -> Node:
    """Pinned."""
    if node := await host.store.acquire(names.target, host.store, record.ref):
        return node
    raise SandboxException("The paused sandbox's snapshot has been removed", "kill it, and create another")


async def _wake(host: Host, record: Paused, timeout: float | None) -> r.SandboxInfo:
    """A failure leaves it paused."""
    async with host.store.releasing(await _snapshot(host, record)) as node:
        chosen = lifecycle.settings_of(host, record.origin, node)
        boot = not record.keeps_memory
        box = await lifecycle.start(host, replace(record.info), record.origin, chosen, node, boot=boot)
        box.log.restore(record.log)
        box.log.add("state", "It was woken.")
        return await to_the_end(_hold_woken(host, box, record, timeout))


async def _hold_woken(host: Host, box: Box, record: Paused, timeout: float | None) -> r.SandboxInfo:
    try:
        box.last_pause = await host.store.call(host.paused.mark_woken, record)
    except BaseException:
        await box.session.shutdown()
        raise
    host.paused_secrets.pop(record.info.sandbox_id, None)
    if record.info.went_back_to:
        _went_back(box, record.info.went_back_to)
    return lifecycle.hold(host, box, timeout)


async def _revive(host: Host, box: Box, record: Paused) -> None:
    """Its machine has died since it woke."""
    async with host.store.releasing(await _snapshot(host, record)) as node:
        await snapshots.replace_session(host, box, node, boot=not record.keeps_memory)
    _went_back(box, record.paused_at)


def _went_back(box: Box, when: datetime | None) -> None:
    box.info.went_back_to, box.has_to_tell = when, True
    box.session.runtime.notify(box.info.went_back_note)
    box.log.add("state", box.info.went_back_note)


@handles(ops.KillSandbox)
async def kill(host: Host, operation: ops.KillSandbox) -> r.Done:
    sandbox_id = operation.sandbox_id
    if (kernel := host.kernels.get(sandbox_id)) and kernel.shut_down:
        kernel.shut_down()
        await asyncio.shield(kernel.session.finished)
        return r.Done()
    while True:  # it may be paused or woken meanwhile
        if (box := host.boxes.get(sandbox_id)) and await host.kill(box, "has been killed"):
            return r.Done()
        async with host.turn(sandbox_id):
            if host.paused.get(sandbox_id):
                with host.paused.taking(sandbox_id) as record:
                    await to_the_end(host.store.call(host.paused.remove, record))
                host.paused_secrets.pop(sandbox_id, None)
                return r.Done()
            host.box(sandbox_id)
