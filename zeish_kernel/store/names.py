"""References: the names that users give, and the other reasons to keep a node."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from zeish_kernel.errors import SnapshotError, SnapshotNotFound
from zeish_kernel.store import references
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store

SHORT_ID = 8
OF_BRANCH = "branch "
"""Then its name and a step, in a `held` reference. Its name stands for its newest snapshot."""
OF_FORK = " fork"
"""Ends such a reference if a fork took the step. The branch's name stands for none of these."""
_NAME = re.compile(r"[\w.-]{1,100}")
_VISIBLE = "kind IN ('name', 'auto', 'kept', 'ended', 'held')"


def check(name: str) -> str:
    if name == "None":
        raise SnapshotError(
            "`None` is no snapshot's name", "a clone has a `snapshot` only after `%%fork --keep`"
        )
    if not _NAME.fullmatch(name):
        raise SnapshotError(
            f"{name[:120]!r} can't name a snapshot", "use up to 100 letters, digits, `_`, `.` and `-`"
        )
    return name


def add(store: Store, ref: Ref, node_id: str) -> None:
    with store.needing_room(), store.db.transaction() as db:
        references.point(db, ref, node_id, store.owners / store.owner)


def target(store: Store, ref: Ref) -> Node | None:
    """The node of a `template`, `restart` or `held` reference, pinned."""
    key = (ref.scope, ref.kind, ref.name)
    with store.needing_room(), store.db.transaction() as db:
        query = "UPDATE refs SET used = ? WHERE scope = ? AND kind = ? AND name = ? RETURNING node"
        rows = db.execute(query, (time.time(), *key)).fetchall()
        return store.pin(rows[-1][0]) if rows else None


def drop(store: Store, ref: Ref) -> None:
    with store.needing_room(), store.db.transaction() as db:
        db.execute(
            "DELETE FROM refs WHERE scope = ? AND kind = ? AND name = ?", (ref.scope, ref.kind, ref.name)
        )


def drop_kinds(store: Store, kinds: Sequence[str]) -> None:
    """Drop every reference of these kinds, in every scope."""
    with store.db.transaction() as db:
        db.executemany("DELETE FROM refs WHERE kind = ?", [(kind,) for kind in kinds])


def drop_scope(store: Store, scope: str) -> None:
    with store.needing_room(), store.db.transaction() as db:
        db.execute("DELETE FROM refs WHERE scope = ?", (scope,))


def drop_node(store: Store, node_id: str, scopes: str) -> None:
    """Drop the references to a node in each scope that matches a glob."""
    with store.needing_room(), store.db.transaction() as db:
        db.execute("DELETE FROM refs WHERE node = ? AND scope GLOB ?", (node_id, scopes))


def add_if_whole(store: Store, node_id: str, refs: Sequence[Ref]) -> Node | None:
    """Pin a node and point `refs` at it, unless it is missing or its content is elsewhere."""
    with store.db.transaction():
        try:
            if not store.node(node_id).disk:
                return None
        except SnapshotNotFound:
            return None
        for ref in refs:
            add(store, ref, node_id)
        return store.pin(node_id)


def _serials(store: Store, scope: str, text: str) -> list[tuple[int, str]]:
    """The references that `text` may mean, the likeliest first: a name, a branch, `name~N`, or the start of an id."""
    name, tilde, back = text.partition("~")
    check(name)
    if tilde and not re.fullmatch(r"[0-9]{1,4}", back):
        raise SnapshotError(f"{text[:120]!r} is no snapshot", f"an earlier target is written `{name}~1`")
    db = store.db.connection
    query = """SELECT serial, node FROM refs WHERE scope = ? AND kind IN ('name', 'kept') AND name = ?
        ORDER BY owner = ? DESC, serial DESC"""
    rows = db.execute(query, (scope, name, store.owner)).fetchall()
    query = f"""SELECT serial, node FROM refs WHERE scope = ? AND kind = 'held'
        AND name GLOB ? AND name NOT GLOB '*{OF_FORK}' ORDER BY serial DESC"""
    rows = rows or db.execute(query, (scope, f"{OF_BRANCH}{name} *")).fetchall()
    if tilde:
        rows = rows[int(back) : int(back) + 1]
    elif not rows and re.fullmatch(r"[0-9a-f]{6,32}", name):
        query = f"SELECT serial, node FROM refs WHERE scope = ? AND {_VISIBLE} AND node LIKE ?"
        rows = db.execute(query, (scope, name + "%")).fetchall()
        if len({node for _, node in rows}) > 1:
            raise SnapshotNotFound(f"Several snapshots' ids start with {name}", "give more of the id")
    if not rows:
        query = (
            "SELECT name FROM refs WHERE scope = ? AND kind = 'name' GROUP BY name ORDER BY max(serial) DESC"
        )
        known = ", ".join(row[0] for row in db.execute(query + " LIMIT 8", (scope,)))
        cure = f"the newest here are {known}" if known else "take one with `%snapshot NAME`"
        raise SnapshotNotFound(f"There is no snapshot {text!r}", cure)
    return rows


def resolve(store: Store, scope: str, text: str) -> Node:
    """The node that `text` means in `scope`, pinned."""
    with store.needing_room(), store.db.transaction():
        return store.pin(_serials(store, scope, text)[0][1])


def remove(store: Store, scope: str, text: str) -> int:
    """Remove a name with its earlier targets, one of those, or an id. Returns how many snapshots that was."""
    with store.needing_room(), store.db.transaction() as db:
        rows = _serials(store, scope, text)
        db.executemany("DELETE FROM refs WHERE serial = ?", [(serial,) for serial, _ in rows])
        nodes = {node for _, node in rows}
        query = "DELETE FROM refs WHERE scope = ? AND kind IN ('auto', 'ended') AND node = ?"
        db.executemany(query, [(scope, node) for node in nodes])
        return len(nodes)


def unused(store: Store, scope: str) -> str:
    """A name for a snapshot that was given none."""
    query = "SELECT name FROM refs WHERE scope = ? AND kind = 'name' AND name GLOB 'snap-[0-9]*'"
    numbers = [name[5:] for (name,) in store.db.connection.execute(query, (scope,))]
    return f"snap-{max((int(n) for n in numbers if n.isdecimal()), default=0) + 1}"


def reachable(store: Store, scope: str, *, templates: bool = True) -> set[str]:
    """The ids of this scope's snapshots."""
    query = f"SELECT node FROM refs WHERE scope = ? AND {_VISIBLE} OR kind = 'template' AND ?"
    return {node for (node,) in store.db.connection.execute(query, (scope, templates))}


def remove_nodes(store: Store, scope: str, nodes: Sequence[str]) -> None:
    """Remove snapshots from a scope, with all their names."""
    with store.needing_room(), store.db.transaction() as db:
        query = f"DELETE FROM refs WHERE scope = ? AND {_VISIBLE} AND node = ?"
        db.executemany(query, [(scope, node) for node in nodes])


def listed(store: Store, scope: str) -> list[str]:
    """A scope's names and kept clones, newest first."""
    query = """SELECT name FROM refs WHERE scope = ? AND kind IN ('name', 'kept')
        GROUP BY name ORDER BY max(serial) DESC"""
    return [name for (name,) in store.db.connection.execute(query, (scope,))]


def stored_bytes(store: Store) -> int:
    """What all scopes' layers take."""
    return int(store.db.connection.execute("SELECT total(bytes) FROM layers").fetchone()[0])


def has_reached(store: Store, scope: str, quota: int) -> bool:
    return stored_bytes(store) >= quota and sum(entry.bytes for entry in entries(store, scope)) >= quota


@dataclass
class Entry:
    """A snapshot as its scope sees it."""

    node: Node
    names: list[str] = field(default_factory=list)
    automatic: bool = True
    parent: str | None = None
    """The nearest ancestor in the same scope."""
    bytes: int = 0
    """What it stores beyond that ancestor, or beyond its template."""


def entries(store: Store, scope: str) -> list[Entry]:
    """A scope's snapshots, oldest first."""
    found: dict[str, Entry] = {}
    with store.db.transaction() as db:
        ages, branches = dict[str, int](), set[str]()
        query = f"SELECT kind, name, node FROM refs WHERE scope = ? AND {_VISIBLE}"
        rows = db.execute(query + " ORDER BY owner = ? DESC, serial DESC", (scope, store.owner)).fetchall()
        for kind, name, node in rows:
            if node not in found:
                found[node] = Entry(store.node(node))
            found[node].automatic &= kind in ("auto", "ended")
            if kind in ("name", "kept"):
                age = ages[name] = ages.get(name, -1) + 1
                found[node].names.append(f"{name}~{age}" if age else name)
            elif (
                name.startswith(OF_BRANCH)
                and not name.endswith(OF_FORK)
                and (branch := name.split()[1]) not in branches
            ):
                branches.add(branch)
                found[node].names.append(branch)
        parents = dict(db.execute("SELECT id, parent FROM nodes"))
        layers = {row[0]: row[1:] for row in db.execute("SELECT id, parent, bytes FROM layers")}
        query = "SELECT memory, disk FROM nodes JOIN refs ON node = id WHERE kind = 'template'"
        counted = {layer for row in db.execute(query) for layer in row}
    ordered = sorted(found.values(), key=lambda entry: entry.node.created)
    for entry in ordered:
        entry.parent = entry.node.parent
        while entry.parent and entry.parent not in found:
            entry.parent = parents.get(entry.parent)
        for layer in (entry.node.memory, entry.node.disk):
            while layer in layers and layer not in counted:
                counted.add(layer)
                layer, size = layers[layer]
                entry.bytes += size
    return ordered


def nearest(store: Store, node_id: str | None, among: list[Entry]) -> str | None:
    """The node itself or its closest ancestor, of those listed."""
    listed = {entry.node.id for entry in among}
    while node_id and node_id not in listed:
        row = store.db.connection.execute("SELECT parent FROM nodes WHERE id = ?", (node_id,)).fetchone()
        node_id = row and row[0]
    return node_id
