"""Scopes: whose snapshots are whose. A notebook's scope follows the file through a rename."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from zeish_kernel.base import file_identity
from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.store import branches, endings
from zeish_kernel.store.store import Store, new_id


class Scope(NamedTuple):
    id: str
    label: str


def _text(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def of_path(store: Store, path: Path) -> str:
    """The scope of a notebook or a folder, made if it has none."""
    path = path.resolve()
    identity = file_identity.identity(path) if path.is_file() else None
    with store.needing_room(), store.db.transaction() as db:
        row = db.execute("SELECT id FROM scopes WHERE identity = ?", (identity,)).fetchone()
        if not row:
            query = "SELECT id, identity FROM scopes WHERE path = ? AND current"
            row = db.execute(query, (_text(path),)).fetchone()
            # Git and some editors replace a notebook with a new file, which is still that notebook.
            if row and row[1] and identity:
                siblings = (file_identity.identity(other) for other in path.parent.glob("*.ipynb"))
                if file_identity.UNTITLED.fullmatch(path.name) or row[1] in siblings:
                    row = None
        scope = str(row[0]) if row else new_id()
        db.execute("UPDATE scopes SET current = 0 WHERE path = ?", (_text(path),))
        db.execute("INSERT OR REPLACE INTO scopes VALUES (?, ?, ?, 1)", (scope, _text(path), identity))
    return scope


def listing(store: Store) -> list[Scope]:
    """Every scope that has snapshots. One that a setting or a program named has its id as its label."""
    query = """
        SELECT scope, path, current FROM refs LEFT JOIN scopes ON scope = id
        WHERE kind NOT IN ('template', 'restart') GROUP BY scope ORDER BY max(serial)"""
    return [
        Scope(scope, scope if path is None else path if current else f"{path} (gone: {scope[:8]})")
        for scope, path, current in store.db.connection.execute(query)
    ]


def find(store: Store, text: str) -> str:
    """The scope that a user means by a path, a scope's name or the start of its id."""
    scopes = listing(store)
    if any(scope.id == text for scope in scopes):
        return text
    if Path(text).exists():
        return of_path(store, Path(text))
    path = _text(Path(text).resolve())
    for scope in scopes:
        if scope.label == path or (len(text) >= 8 and scope.id.startswith(text)):
            return scope.id
    raise SnapshotNotFound(
        f"No notebook or scope {text!r} has snapshots", "`zeish snapshots` lists those that do"
    )


def with_name(store: Store, name: str, besides: str) -> list[Path]:
    """The other notebooks that have a snapshot of this name, the latest first."""
    query = """
        SELECT path FROM refs JOIN scopes ON scope = id WHERE kind = 'name' AND name = ? AND scope != ? AND current
        GROUP BY path ORDER BY max(serial) DESC LIMIT 20"""
    return [Path(path) for (path,) in store.db.connection.execute(query, (name, besides))]


def move(store: Store, source: str, destination: str) -> int:
    """Give one scope's snapshots to another. Where both have a name, the newer target comes first."""
    with store.needing_room(), store.db.transaction() as db:
        branches.move(store, source, destination)
        endings.move(store, source, destination)
        return db.execute("UPDATE refs SET scope = ? WHERE scope = ?", (destination, source)).rowcount
