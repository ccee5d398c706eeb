"""Sandboxes' snapshots. Each is held under its id, which never moves, and may have a name in its scope."""

from __future__ import annotations

import asyncio
import glob
from dataclasses import replace
from datetime import UTC, datetime

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException, retyped
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.cluster import kept
from zeish_kernel.errors import SnapshotError, SnapshotNotFound
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.sandboxes import branch, syncing
from zeish_kernel.sandboxes.box import Box
from zeish_kernel.sandboxes.host import Host, handles, page
from zeish_kernel.sandboxes.paused import Paused
from zeish_kernel.store import names, saved
from zeish_kernel.store.records import Node, Ref

_TO_RENEW = 60
"""The least that is left of a `timeout` after a restart, during which its client couldn't renew it."""


def _scopes(host: Host) -> str:
    return "*" if host.trusts_caller else host.scopes


async def pin(host: Host, snapshot_id: str) -> Node:
    """A snapshot by its whole id. A server gives only those that its own sandboxes saved."""
    store = host.store
    if host.trusts_caller:
        return await store.acquire(store.pin, snapshot_id)
    return await store.acquire(saved.pin, store, snapshot_id, _scopes(host))


def _when(created: float) -> datetime:
    return datetime.fromtimestamp(created, UTC)


def draft_record(host: Host, box: Box, event: str, *, asked: bool) -> Paused:
    """The record of a sandbox that is being saved. Unless it was `asked` to pause, it wakes by itself."""
    record, now = host.paused.draft(box.info, box.origin, box.last_pause), datetime.now(UTC)
    record.log = [*box.log.entries, r.LogEntry(now, "state", event)]
    if box.has_to_tell:
        record.info.went_back_to = box.info.went_back_to
    if not asked:
        record.seconds_left = (
            max(_TO_RENEW, (box.info.end_at - now).total_seconds()) if box.info.end_at else 0
        )
    return record


async def _keep_as_way_back(host: Host, box: Box, node: Node) -> None:
    """If the sandbox ends without a pause, it comes back from this snapshot."""
    store = host.store
    async with box.recording:
        host.box(box.info.sandbox_id)  # it may have been killed or paused meanwhile
        record = draft_record(host, box, f"It was saved as {node.id}.", asked=not host.pauses_on_stop)
        record.holder, record.woken = store.owner, True
        await store.call(names.add, store, record.ref, node.id)
        try:
            await store.call(host.paused.sync_snapshots)
            await store.call(host.paused.put, record)
        except BaseException:
            await store.call(names.drop, store, record.ref)
            raise
        box.last_pause = record


@handles(ops.CreateSnapshot)
async def create(host: Host, operation: ops.CreateSnapshot) -> r.SnapshotInfo:
    box = host.box(operation.sandbox_id)
    session = box.live
    try:
        named = [names.check(operation.name)] if operation.name else []
    except SnapshotError as error:
        raise retyped(error, InvalidArgumentException) from None
    refs = [
        Ref(session.timeline.scope, "held"),
        *(Ref(session.timeline.scope, "name", name) for name in named),
    ]
    await syncing.before_copy(box)
    node = await session.snapshot(Turn.WAIT, refs)
    if host.pauses_on_stop or box.info.lifecycle.on_timeout == "pause":
        await to_the_end(_keep_as_way_back(host, box, node))
    return r.SnapshotInfo(node.id, named, _when(node.created))


@handles(ops.RestoreSnapshot)
async def restore(host: Host, operation: ops.RestoreSnapshot) -> r.SandboxInfo:
    box = host.box(operation.sandbox_id)
    try:
        node = await box.session.timeline.resolve(operation.snapshot)
    except SnapshotNotFound:
        if len(operation.snapshot) != 32:
            raise
        node = await pin(host, operation.snapshot)
    async with host.store.releasing(await kept.whole(box.session.runtime, node)) as node:
        await box.log_traffic()
        async with box.changing:
            if has_died := not host.box(operation.sandbox_id).session.running:
                await replace_session(host, box, node)
        if not has_died:
            await box.session.moves.restore(Turn.STOP, node.id, undoable=False)
            box.describe()
    box.log.add("state", f"It was restored to {node.id}.")
    async with branch.step(box, "# Back to an earlier state", is_cell=False):
        pass  # or the branch's name would stand for what has been undone
    return replace(box.info)


async def replace_session(host: Host, box: Box, node: Node, *, boot: bool = False) -> None:
    """A session whose machine has died can't restore itself."""
    old, sandbox_id = box.session, box.info.sandbox_id
    with host.room_for(1, node.manifest.platform.hardware.memory):
        new = await host.start(sandbox_id, box.origin, old.runtime.settings, node, boot=boot)
    if host.boxes.get(sandbox_id) is not box:
        await to_the_end(new.shutdown())
        host.box(sandbox_id)
    box.session = new
    host.adopt(box)
    await old.shutdown()


@handles(ops.ListSnapshots)
async def list_snapshots(host: Host, operation: ops.ListSnapshots) -> ops.Page[r.SnapshotInfo]:
    scopes = host.scopes
    if name := operation.sandbox_id:
        scopes = glob.escape((host.paused.get(name) or host.box(name)).origin.scope)
    found = await host.store.call(saved.listing, host.store, scopes)
    infos = {
        f"{one.created:.6f}-{one.id}": r.SnapshotInfo(one.id, one.names, _when(one.created)) for one in found
    }
    return page(operation, infos)


@handles(ops.DeleteSnapshot)
async def delete(host: Host, operation: ops.DeleteSnapshot) -> r.Done:
    from zeish_kernel.store import gc

    removed = await host.store.call(saved.remove, host.store, operation.snapshot_id, _scopes(host))
    if removed:
        host.tasks.spawn(asyncio.to_thread(gc.collect, host.store))
    return r.Done(removed)
