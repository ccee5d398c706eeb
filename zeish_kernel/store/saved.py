"""The snapshots that programs and their magics have saved, by id. `scopes` is a glob of whose they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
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


def sizes(store: Store, scopes: Sequence[str], *beside: str | None) -> dict[str, int]:
    """What the snapshots of any of these globs store beyond the templates, by id. A layer counts for the oldest.

    What the layers `beside` add to that is under the empty id.
    """
    heads = "SELECT id, memory, disk FROM nodes JOIN refs ON node = id WHERE"
    with store.db.transaction() as db:
        layers = {row[0]: row[1:] for row in db.execute("SELECT id, parent, bytes FROM layers")}
        templates = db.execute(f"{heads} kind = 'template'")
        own = db.execute(f"{heads} {' OR '.join(['scope GLOB ?'] * len(scopes))} ORDER BY created", scopes)

    def claim(chains: Sequence[str | None]) -> int:
        total = 0
        for layer in chains:
            while layer in layers:
                layer, size = layers.pop(layer)
                total += size
        return total

    claim([layer for row in templates for layer in row[1:]])
    found: Counter[str] = Counter()
    for node, *chains in own:
        found[node] += claim(chains)
    found[""] = claim(beside)
    return found


def remove(store: Store, node_id: str, scopes: str) -> bool:
    """Returns whether there was such a snapshot."""
    query = f"DELETE FROM refs WHERE node = ? AND scope GLOB ? AND {_SAVED}"
    with store.needing_room(), store.db.transaction() as db:
        return bool(db.execute(query, (node_id, scopes)).rowcount)
