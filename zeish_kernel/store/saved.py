"""The snapshots that programs and their magics have saved, by id. `scopes` is a glob of whose they are."""

from __future__ import annotations

from dataclasses import dataclass, field

from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Store

_SAVED = "(kind IN ('name', 'kept') OR kind = 'held' AND name = '')"  # a paused sandbox's `held` has a name


@dataclass
class Saved:
    id: str
    created: float
    names: list[str] = field(default_factory=list)


def pin(store: Store, node_id: str, scopes: str) -> Node:
    query = f"SELECT 1 FROM refs WHERE node = ? AND scope GLOB ? AND {_SAVED}"
    with store.db.transaction() as db:
        if not db.execute(query, (node_id, scopes)).fetchone():
            raise SnapshotNotFound(f"No snapshot has the id {node_id!r}", "list the snapshots to see theirs")
        return store.pin(node_id)


def listing(store: Store, scopes: str) -> list[Saved]:
    query = f"""SELECT node, created, scope, name FROM refs JOIN nodes ON node = id
        WHERE scope GLOB ? AND {_SAVED} ORDER BY serial DESC"""
    found: dict[str, Saved] = {}
    taken = set()
    for node, created, scope, name in store.db.connection.execute(query, (scopes,)).fetchall():
        saved = found.setdefault(node, Saved(node, created))
        if name and (scope, name) not in taken:  # only a name's newest target has it
            taken.add((scope, name))
            saved.names.append(name)
    return list(found.values())


def remove(store: Store, node_id: str, scopes: str) -> bool:
    """Returns whether there was such a snapshot."""
    query = f"DELETE FROM refs WHERE node = ? AND scope GLOB ? AND {_SAVED}"
    with store.needing_room(), store.db.transaction() as db:
        return bool(db.execute(query, (node_id, scopes)).rowcount)
