"""Finds the snapshot that a user names on the command line."""

import asyncio
import contextlib
from pathlib import Path

from zeish_kernel import settings
from zeish_kernel.cluster.kept import bring_home
from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names, scopes
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Store


def whole_snapshot(store: Store, text: str, scope: str | None) -> Node:
    """The pinned node, fetched first if it is a clone that was kept on a cluster."""
    _, node = snapshot(store, text, scope)
    if node.disk:
        return node
    return asyncio.run(bring_home(Runtime(store, settings.load(Path.cwd()), Path.cwd()), node))


def snapshot(store: Store, text: str, scope: str | None) -> tuple[str, Node]:
    """Its scope, and the pinned node."""
    if scope:
        scope = scopes.find(store, scope)
        return scope, names.resolve(store, scope, text)
    found = {}
    for candidate in scopes.listing(store):
        with contextlib.suppress(SnapshotNotFound):
            found[candidate] = names.resolve(store, candidate.id, text)
    if not found:
        raise SnapshotNotFound(f"There is no snapshot {text!r}", "`zeish snapshots` lists them")
    if len({node.id for node in found.values()}) > 1:
        owners = ", ".join(candidate.label for candidate in found)
        raise SnapshotNotFound(f"{text!r} is a snapshot of each of {owners}", "choose one with --scope")
    owner, node = next(iter(found.items()))
    return owner.id, node
