"""Makes a new database from the mirror, and from what can still be read of the old one."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple, TypeVar

from zeish_kernel.base.files import fsync
from zeish_kernel.base.locks import is_held, locked
from zeish_kernel.errors import StoreDamaged
from zeish_kernel.store import mirror, pin_files, schema
from zeish_kernel.store.connection import Connection
from zeish_kernel.store.database import format_of
from zeish_kernel.store.mirror import Row
from zeish_kernel.store.records import Manifest
from zeish_kernel.store.store import Store

T = TypeVar("T")

_DROP_LOOSE_ENDS = (
    "DELETE FROM layers WHERE parent NOT IN (SELECT id FROM layers) AND parent IS NOT NULL",
    """DELETE FROM nodes WHERE memory NOT IN (SELECT id FROM layers) AND memory IS NOT NULL
        OR disk != '' AND (disk NOT IN (SELECT id FROM layers)
            OR memory IS NOT NULL AND id NOT IN (SELECT node FROM states))""",
    "DELETE FROM refs WHERE node NOT IN (SELECT id FROM nodes)",
    "DELETE FROM states WHERE node NOT IN (SELECT id FROM nodes)",
)


class Rebuilt(NamedTuple):
    nodes: int
    lost: list[str]
    """The names whose snapshots couldn't be put together."""
    unplaced: int
    """How many stored files no snapshot was found for."""
    aside: Path
    """Holds those, and the old database."""


def rebuild(store: Store) -> Rebuilt:
    """Running kernels move to the new database. A kill at any point leaves a store that this can rebuild."""
    path, draft = store.db.path, store.scratch()
    with locked(store.folder / "gc.lock"), store.mirror.locked(), locked(store.db.lock), ExitStack() as stack:
        old = (
            stack.enter_context(closing(Connection(path))) if path.exists() and path.stat().st_size else None
        )
        _ask(old, format_of)
        _ask(old, lambda old: old.execute("BEGIN IMMEDIATE"))
        rows = _gather(store, old)
        draft.touch(0o600)
        with closing(Connection(draft)) as new:
            new.executescript(schema.upgrade(0))
            lost = _fill(store, new, rows)
            new.executescript(schema.MIRROR_ALL)
            nodes = len(new.execute("SELECT 1 FROM nodes"))
            named = {
                name for (name,) in new.execute("SELECT file FROM layers UNION SELECT attachment FROM nodes")
            }
        fsync(draft)
        unplaced = [store.files / name for name in set(os.listdir(store.files)) - named]
        aside = set_aside(store, [*unplaced, *(Path(f"{path}{end}") for end in ("", "-wal", "-shm"))])
        draft.rename(path)
        fsync(store.folder)
    store.sync()
    return Rebuilt(nodes, lost, len(unplaced), aside)


def set_aside(store: Store, files: list[Path]) -> Path:
    """Move files to a new folder, which only the user deletes."""
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-"), dir=store.home.folder("damaged")))
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            file.rename(folder / file.name)
    return folder


def _ask(old: Connection | None, question: Callable[[Connection], T]) -> T | None:
    with contextlib.suppress(StoreDamaged):
        return question(old) if old else None
    return None


def _gather(store: Store, old: Connection | None) -> dict[str, list[Row]]:
    """A row's copy has a checksum, and so wins, unless the database says that the row has changed since."""
    behind = _ask(old, mirror.behind) or set()
    gathered = {"notes": _ask(old, lambda old: list(old.execute("SELECT * FROM notes"))) or []}
    for table in schema.MIRRORED:
        readable = _ask(old, lambda old: mirror.select(old, table))  # noqa: B023
        rows = dict(readable or {})
        for key, row in store.mirror.rows(table):
            if readable is None or (table, key) not in behind:
                rows[key] = row
        gathered[table] = list(rows.values())
    return gathered


def _fill(store: Store, db: Connection, rows: dict[str, list[Row]]) -> list[str]:
    # A database that was put back from a backup may have used a serial a second time.
    rows["refs"] = [(None, *row[1:]) for row in sorted(rows["refs"], key=lambda row: row[0])]
    db.execute("BEGIN")
    for table, found in rows.items():
        width = len(db.execute(f"PRAGMA table_info({table})"))
        statement = f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * width)})"
        db.executemany(statement, [row for row in found if len(row) == width])
    for node, manifest in db.execute("SELECT id, manifest FROM nodes"):
        try:
            Manifest.loads(manifest)
        except (ValueError, LookupError, TypeError):
            db.execute("DELETE FROM nodes WHERE id = ?", (node,))
    names = "SELECT scope, name FROM refs WHERE kind = 'name'"
    before = set(db.execute(names))
    for statement in _DROP_LOOSE_ENDS:
        while db.execute(statement).rowcount:
            pass
    for owner in filter(is_held, store.owners.glob("[!.]*")):
        pins = [(owner.name, node) for node in pin_files.nodes(owner)]
        db.executemany("INSERT INTO pins SELECT ?, id FROM nodes WHERE id = ?", pins)
    store.mirror.mark(db, {(table, key) for table in schema.MIRRORED for key in store.mirror.keys(table)})
    db.execute("COMMIT")
    return sorted(name for _, name in before - set(db.execute(names)))
