"""A copy of the database in plain files, one for each row. It is a second opinion, and what a repair starts from.

A file is `mirror/TABLE/KEY`: a line with the CRC-32 of the rest, then the row as a JSON list. It is written only
after its row is on disk. Until then the table `unmirrored` lists the row, so any other difference is damage.
"""

from __future__ import annotations

import base64
import errno
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from zeish_kernel.base.files import fsync
from zeish_kernel.base.locks import locked
from zeish_kernel.base.stamps import UNREADABLE
from zeish_kernel.store.connection import Connection, damaged
from zeish_kernel.store.database import Database
from zeish_kernel.store.schema import MIRRORED

Row = tuple[Any, ...]

_LOOSE_ENDS = """
    SELECT 'a name has no snapshot' FROM refs WHERE node NOT IN (SELECT id FROM nodes)
    UNION SELECT 'a snapshot has no layer' FROM nodes
        WHERE memory NOT IN (SELECT id FROM layers) AND memory IS NOT NULL
        OR disk NOT IN (SELECT id FROM layers) AND disk != ''
    UNION SELECT 'a layer has no parent' FROM layers WHERE parent NOT IN (SELECT id FROM layers)"""


def _encode(row: Row) -> bytes:
    body = json.dumps(row, default=lambda blob: {"base64": base64.b64encode(blob).decode()}).encode()
    return b"%08x\n%s" % (zlib.crc32(body), body)


def _decode(content: bytes) -> Row | None:
    crc, _, body = content.partition(b"\n")
    if crc != b"%08x" % zlib.crc32(body):
        return None
    return tuple(json.loads(body, object_hook=lambda blob: base64.b64decode(blob["base64"])))


def select(db: Connection, table: str, key: str | None = None) -> dict[str, Row]:
    """A table's rows by their keys: all, or the one with that key."""
    expression = MIRRORED[table].format(table)
    query = f"SELECT {expression}, * FROM {table}"
    rows = db.execute(query) if key is None else db.execute(f"{query} WHERE {expression} = ?", (key,))
    return {str(row[0]): row[1:] for row in rows}


def behind(db: Connection) -> set[tuple[str, str]]:
    """The table and the key of each row whose file is out of date."""
    return set(db.execute("SELECT source, key FROM unmirrored"))


class Mirror:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.folder = db.path.parent / "mirror"

    def locked(self) -> AbstractContextManager[None]:
        """Keep the files as they are. Take it before the store's lock."""
        return locked(self.folder.with_suffix(".lock"))

    def _path(self, table: str, key: str) -> Path:
        return self.folder / table / quote(key, safe="")

    def keys(self, table: str) -> set[str]:
        folder = self.folder / table
        return set(map(unquote, os.listdir(folder))) if folder.exists() else set()

    def read(self, table: str, key: str) -> Row | None:
        """None if the file is missing or damaged."""
        try:
            return _decode(self._path(table, key).read_bytes())
        except OSError as error:
            if error.errno not in (errno.ENOENT, *UNREADABLE):
                raise
            return None

    def rows(self, table: str) -> Iterator[tuple[str, Row]]:
        return ((key, row) for key in self.keys(table) if (row := self.read(table, key)))

    def update(self) -> None:
        """Put the database on disk, and then the files of the rows that have changed."""
        if not self._db.connection.execute("SELECT 1 FROM unmirrored LIMIT 1"):
            return
        with self.locked():
            with self._db.transaction(durable=True) as db:
                db.execute("UPDATE unmirrored SET taken = taken + 1")  # only a commit that writes is synced
                due = {(table, key): select(db, table, key).get(key) for table, key in behind(db)}
            self.folder.mkdir(0o700, exist_ok=True)
            for (table, key), row in sorted(due.items(), key=lambda item: item[1] is None):
                if row:
                    self._write(self._path(table, key), row)
                else:
                    self._path(table, key).unlink(missing_ok=True)
            for folder in {self.folder / table for table, _ in due}:
                if folder.exists():
                    fsync(folder)
            with self._db.transaction() as db:
                db.execute("DELETE FROM unmirrored WHERE taken")

    def _write(self, path: Path, row: Row) -> None:
        if not path.parent.exists():
            path.parent.mkdir(0o700)
            fsync(self.folder)
        (draft := self.folder / "draft").write_bytes(_encode(row))
        fsync(draft)
        draft.replace(path)

    def confirm(self, table: str, key: str) -> None:
        """Raise if a row isn't what its file says. SQLite itself wouldn't notice a changed byte in a value."""

        def differs() -> bool:
            db, copy = self._db.connection, self.read(table, key)
            return bool(copy) and select(db, table, key).get(key) != copy and (table, key) not in behind(db)

        if differs():
            with self.locked():  # an update may have been under way
                if differs():
                    raise damaged(self._db.path, f"its record of {key[:8]} has changed")

    def audit(self) -> None:
        """Raise if the database has lost a row. A row that has lost its file gets one at the next update."""
        self._db.open()
        with self.locked():
            files = {(table, key) for table in MIRRORED for key in self.keys(table)}
            with self._db.transaction() as db:
                known = behind(db)
                for table, key in MIRRORED.items():
                    known.update(db.execute(f"SELECT '{table}', {key.format(table)} FROM {table}"))
                if lost := files - known:
                    raise damaged(self._db.path, f"it has lost {len(lost)} of its rows")
                if loose := db.execute(_LOOSE_ENDS):
                    raise damaged(self._db.path, loose[0][0])
                self.mark(db, known - files - behind(db))

    @staticmethod
    def mark(db: Connection, rows: set[tuple[str, str]]) -> None:
        """Have these rows' files written, or deleted, at the next update."""
        db.executemany("INSERT INTO unmirrored (source, key) VALUES (?, ?)", rows)
