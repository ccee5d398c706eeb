"""The snapshots that programs and their magics have saved, by id. `scopes` is a glob of whose they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store

_SAVED = "(kind IN ('name', 'kept') OR kind = 'held' AND name = '')"  # a paused sandbox's `held` has a name
_FREE_TEMPLATES = 4
"""Each size and each image has its own, so any number of them would be a way around a quota."""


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


def sizes(
    store: Store, scopes: Sequence[str], parent: Node | None = None, *, automatic: bool = True
) -> dict[str, int]:
    """What the snapshots of these globs store, by id, with the restarts whose keys match.

    A layer counts for the oldest, and the first few templates that they rest on for none.
    What `parent` adds is under the empty id.
    """
    heads = "SELECT id, memory, disk FROM nodes JOIN refs ON node = id WHERE"
    matches = " OR ".join(["CASE kind WHEN 'restart' THEN name ELSE scope END GLOB ?"] * len(scopes))
    with store.db.transaction() as db:
        layers = {row[0]: row[1:] for row in db.execute("SELECT id, parent, bytes FROM layers")}
        templates = {memory: disk for _, memory, disk in db.execute(f"{heads} kind = 'template'")}
        own = db.execute(
            f"{heads} ({matches}) AND (? OR kind != 'auto') ORDER BY created", [*scopes, automatic]
        )
    free = _FREE_TEMPLATES

    def claim(*chains: str | None) -> int:
        nonlocal free
        total = 0
        for layer in chains:
            while layer in layers:
                if free and layer in templates:
                    free -= 1
                    claim(templates.pop(layer), layer)
                    break
                layer, size = layers.pop(layer)
                total += size
        return total

    found: Counter[str] = Counter()
    for node, memory, disk in own:
        found[node] += claim(memory, disk)
    found[""] = claim(parent.memory, parent.disk) if parent else 0
    return found


def targets(store: Store, refs: Sequence[Ref]) -> list[str]:
    """The ids of their snapshots, but for those that a program has saved too."""
    query = f"""SELECT node FROM refs WHERE scope = ? AND kind = ? AND name = ?
        AND node NOT IN (SELECT node FROM refs WHERE {_SAVED})"""
    return [
        node
        for ref in refs
        for (node,) in store.db.connection.execute(query, (ref.scope, ref.kind, ref.name))
    ]


def remove(store: Store, node_id: str, scopes: str) -> bool:
    """Returns whether there was such a snapshot."""
    query = f"DELETE FROM refs WHERE node = ? AND scope GLOB ? AND {_SAVED}"
    with store.needing_room(), store.db.transaction() as db:
        return bool(db.execute(query, (node_id, scopes)).rowcount)
