"""Sandboxes' snapshots. Each is held under its id, which never moves, and may have a name in its scope."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import UTC, datetime

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException, retyped
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.errors import SnapshotError, SnapshotNotFound
from zeish_kernel.kernel.kernel import Kernel
from zeish_kernel.sandboxes.box import Box
from zeish_kernel.sandboxes.host import Host, handles, page
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref

_SAVED = "(kind IN ('name', 'kept') OR kind = 'held' AND name = '')"
"""What a caller or its magics saved, and not the snapshot of a paused sandbox."""


@contextlib.asynccontextmanager
async def between_cells(kernel: Kernel) -> AsyncIterator[None]:
    await kernel.acquire()
    try:
        yield
    finally:
        kernel.lock.release()


def _pattern(host: Host) -> str:
    return "*" if host.trusts_caller else f"{host.realm}-*"


def pin(host: Host, snapshot_id: str) -> Node:
    """A snapshot by its whole id. A server gives only those that its own sandboxes saved."""
    query = f"SELECT 1 FROM refs WHERE node = ? AND scope GLOB ? AND {_SAVED}"
    with host.store.db.transaction() as db:
        if not host.trusts_caller and not db.execute(query, (snapshot_id, _pattern(host))).fetchone():
            raise SnapshotNotFound(
                f"No snapshot has the id {snapshot_id!r}", "list the snapshots to see theirs"
            )
        return host.store.pin(snapshot_id)


def _when(created: float) -> datetime:
    return datetime.fromtimestamp(created, UTC)


@handles(ops.CreateSnapshot)
async def create(host: Host, operation: ops.CreateSnapshot) -> r.SnapshotInfo:
    kernel = host.box(operation.sandbox_id).live
    try:
        named = [names.check(operation.name)] if operation.name else []
    except SnapshotError as error:
        raise retyped(error, InvalidArgumentException) from None
    refs = [Ref(kernel.scope, "held"), *(Ref(kernel.scope, "name", name) for name in named)]
    async with between_cells(kernel):
        node = await kernel.timeline.save(refs)
        kernel.timeline.history.current = node.id
        kernel.timeline.tidy(node)
    return r.SnapshotInfo(node.id, named, _when(node.created))


@handles(ops.RestoreSnapshot)
async def restore(host: Host, operation: ops.RestoreSnapshot) -> r.SandboxInfo:
    box = host.box(operation.sandbox_id)
    async with box.changing:
        kernel = host.box(operation.sandbox_id).kernel
        try:
            node = await kernel.timeline.resolve(operation.snapshot)
        except SnapshotNotFound:
            if len(operation.snapshot) != 32:
                raise
            node = pin(host, operation.snapshot)
        if kernel.running and not kernel.lock.locked():
            async with between_cells(kernel):
                await kernel.timeline.restore(node)
        else:
            try:
                await _replace_kernel(host, box, node)
            finally:
                host.store.unpin(node)
    return replace(box.info)


async def _replace_kernel(host: Host, box: Box, node: Node) -> None:
    """A dead kernel can't restore itself, and a stuck cell would never let it."""
    old, sandbox_id = box.kernel, box.info.sandbox_id
    with host.room_for(0 if old.running else 1):
        new = await host.start(sandbox_id, box.origin, old.runtime.settings, node)
    if host.boxes.get(sandbox_id) is not box:
        await to_the_end(new.shutdown())
        host.box(sandbox_id)
    box.kernel = new
    host.adopt(box)
    await old.shutdown()


@handles(ops.ListSnapshots)
async def list_snapshots(host: Host, operation: ops.ListSnapshots) -> ops.Page[r.SnapshotInfo]:
    test, scope = "GLOB", f"{host.realm}-*"
    if operation.sandbox_id:
        test, scope = (
            "=",
            (host.paused.get(operation.sandbox_id) or host.box(operation.sandbox_id)).origin.scope,
        )
    query = f"""SELECT node, created, scope, name FROM refs JOIN nodes ON node = id
        WHERE scope {test} ? AND {_SAVED} ORDER BY serial DESC"""
    found: dict[str, r.SnapshotInfo] = {}
    taken = set()
    for node, created, owner, name in host.store.db.connection.execute(query, (scope,)).fetchall():
        info = found.setdefault(f"{created:.6f}-{node}", r.SnapshotInfo(node, [], _when(created)))
        if name and (owner, name) not in taken:  # only a name's newest target has it
            taken.add((owner, name))
            info.names.append(name)
    return page(operation, found)


@handles(ops.DeleteSnapshot)
async def delete(host: Host, operation: ops.DeleteSnapshot) -> r.Done:
    from zeish_kernel.store import gc

    query = f"DELETE FROM refs WHERE node = ? AND scope GLOB ? AND {_SAVED}"
    with host.store.needing_room(), host.store.db.transaction() as db:
        removed = db.execute(query, (operation.snapshot_id, _pattern(host))).rowcount
    if removed:
        host.tasks.spawn(asyncio.to_thread(gc.collect, host.store))
    return r.Done(bool(removed))
