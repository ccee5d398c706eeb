"""Sandboxes that are clones of a notebook."""

from __future__ import annotations

import os
from pathlib import Path

from zeish_kernel import settings
from zeish_kernel.api import local
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException, NotFoundException
from zeish_kernel.cluster.kept import whole
from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.kernel.history import History
from zeish_kernel.runtime import Runtime
from zeish_kernel.sandboxes import lifecycle
from zeish_kernel.sandboxes.host import Host, handles
from zeish_kernel.sandboxes.origin import Branch, Origin
from zeish_kernel.store import endings, names, scopes
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Store


@handles(local.SavePresent)
async def save_present(host: Host, operation: local.SavePresent) -> str:
    return await host.box(operation.sandbox_id).live.save_present()


@handles(local.ReportFiles)
async def report_files(host: Host, operation: local.ReportFiles) -> str:
    session = host.box(operation.sandbox_id).live
    lines = await session.workspace.report(session.machine, operation.written)
    notices, session.runtime.notices[:] = session.runtime.notices[:], []
    return "\n".join([*notices, *lines])


def _last_state(store: Store, scope: str, path: Path) -> Node:
    """Pinned."""
    kept, ending = names.reachable(store, scope, templates=False), endings.last(store, scope, "")
    for _, snapshot in History.loads(ending.history).snapshots() if ending else ():
        if snapshot in kept:
            return store.pin(snapshot)
    raise NotFoundException(
        f"No kernel of {path.name} runs on this host, and none has left a state",
        "run it on a zeish kernel first, or name one of its snapshots",
    )


def _named(store: Store, scope: str, text: str) -> Node:
    """Pinned. A whole id may be that of a clone's own snapshot."""
    try:
        return names.resolve(store, scope, text)
    except SnapshotNotFound:
        if len(text) != 32:
            raise
        return store.pin(text)


@handles(local.CreateHere)
async def create(host: Host, operation: local.CreateHere) -> r.SandboxInfo:
    origin = lifecycle.new_origin(host, operation)
    origin.owner, origin.is_fork = operation.owner, operation.is_fork
    if not operation.notebook:
        return await lifecycle.create_from(host, operation, origin)
    store, path = host.store, Path(operation.notebook).expanduser().resolve()
    scope = await store.call(scopes.of_path, store, path) if path.is_file() else ""
    if (target := await local.find(store.home, operation.notebook, scope)) and target.role != "kernel":
        raise InvalidArgumentException(f"{target.label} is no notebook with a machine on this host.")
    if not scope and not target:
        raise NotFoundException(f"There is no notebook {path}", "give its path, or its id from `zeish ps`")
    path = path if scope or not target else Path(target.label)
    folder = path if path.is_dir() else path.parent
    its_own = settings.load(folder)
    scope = target.scope if target else its_own.snapshot_scope or scope
    _hold_files(origin, folder, target.root if target else its_own.workspace_root or None, its_own.workspace)
    origin.branch = Branch(scope, names.check(operation.branch or f"agent-{os.urandom(2).hex()}"), path.stem)
    if operation.template:
        node = await store.acquire(_named, store, scope, operation.template)
    elif target:
        saved = await local.Neighbour(target).call(local.SavePresent(sandbox_id=target.id))
        node = await store.acquire(store.pin, saved)
    else:
        node = await store.acquire(_last_state, store, scope, path)
    async with store.releasing(await whole(Runtime(store, its_own, folder), node)) as node:
        return await lifecycle.create_from(host, operation.model_copy(update={"template": node.id}), origin)


def _hold_files(origin: Origin, folder: Path, root: str | None, usual: str) -> None:
    """`root` is empty for a kernel that has no workspace, and None where only the `usual` setting can tell."""
    if origin.settings.get("workspace", "copy") not in ("copy", "none"):
        raise InvalidArgumentException("A notebook's clone has all its changes held", "leave `workspace` out")
    has_files = usual != "none" if root is None else bool(root)
    origin.folder = str(folder)
    origin.settings.setdefault("workspace", "copy" if has_files else "none")
    origin.settings |= {"snapshot_scope": "", **({"workspace_root": root} if root else {})}
