"""What guests have done to a project. It tells a result from an edit by the user, and what an undo takes back."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from zeish_kernel.base.file_identity import identity
from zeish_kernel.base.home import Home
from zeish_kernel.errors import HostError
from zeish_kernel.workspace.entries import Entry, identity_of

_SCHEMA = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS facts (stamp TEXT PRIMARY KEY, mode, version, by, made, why, over) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS runs (path BLOB, owner, epoch, since, under, version, until);
CREATE INDEX IF NOT EXISTS runs_by_path ON runs (path, owner);
CREATE TABLE IF NOT EXISTS earlier (source BLOB PRIMARY KEY, mark, at, size, made, entry);
CREATE INDEX IF NOT EXISTS earlier_by_mark ON earlier (mark);
CREATE TABLE IF NOT EXISTS folders (path BLOB UNIQUE, identity);
CREATE INDEX IF NOT EXISTS folders_by_identity ON folders (identity);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value);
PRAGMA synchronous = NORMAL;
"""
_MOST_ROWS = 500_000
_WAIT_SECONDS = 600


SETTLED = "!"
"""A version that no file has."""


class Run(NamedTuple):
    """One notebook's writes to a path, from one start or restore on, with no one else's between them."""

    path: str
    since: int
    under: str
    """The version before them."""
    version: str
    until: int


def file_for(home: Home, key: Path | str, ending: str) -> Path:
    return home.path / "workspaces" / f"{sha256(os.fsencode(key)).hexdigest()[:32]}.{ending}"


def _raw(text: str) -> bytes:
    """A name need not be UTF-8."""
    return text.encode(errors="surrogatepass")


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogatepass")


class Ledger:
    """One for each root, wherever that is moved. A file that it doesn't know is the user's, which loses nothing."""

    def __init__(self, home: Home, root: Path) -> None:
        self.folder = home.folder("workspaces")
        self._path = file_for(home, identity(root) or root, "3.db")
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    @property
    def _db(self) -> sqlite3.Connection:
        if not self._connection:
            db = sqlite3.connect(self._path, _WAIT_SECONDS, isolation_level=None, check_same_thread=False)
            db.executescript(_SCHEMA)
            self._connection = db
        return self._connection

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Around every other method. No other thread or kernel then writes to the project."""
        with self._lock:
            try:
                self._db.execute("BEGIN IMMEDIATE")
                try:
                    yield
                finally:  # the files have been written, whatever has failed since
                    self._db.commit()
            except sqlite3.Error as error:
                cure = (
                    f"free some space. If {self._path} is damaged, delete it: outputs then count as your own"
                )
                raise HostError(f"The project's ledger can't be used ({error})", cure) from None

    def facts(self, stamp: str) -> tuple[int, str, str, bool, str, str | None] | None:
        """An entry's mode, version, by, made, why and over."""
        row = self._db.execute("SELECT * FROM facts WHERE stamp = ?", (stamp,)).fetchone()
        return (
            (row[1], row[2], _text(row[3]), bool(row[4]), row[5], row[6] and _text(row[6])) if row else None
        )

    def learn(self, entries: Iterable[Entry], gone: Iterable[str] = ()) -> None:
        self._db.executemany("DELETE FROM facts WHERE stamp = ?", zip(gone))
        rows = (
            (e.stamp, e.mode, e.version, _raw(e.by), e.made, e.why, e.over and _raw(e.over)) for e in entries
        )
        self._db.executemany("REPLACE INTO facts VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def wrote(self, owner: str, epoch: int, since: int, steps: Iterable[tuple[str, str, str]]) -> None:
        """Each step is a path, with its versions before and after."""
        last = "SELECT max(rowid) FROM runs WHERE path = ?1 AND owner = ?2"
        goes_on = f"SELECT 1 FROM runs WHERE rowid = ({last}) AND epoch = ?3 AND version = ?5"
        rows = [(_raw(path), _raw(owner), epoch, since, _raw(old), _raw(new)) for path, old, new in steps]
        self._db.executemany(
            f"INSERT INTO runs SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?4 WHERE NOT EXISTS ({goes_on})", rows
        )
        self._db.executemany(
            f"UPDATE runs SET version = ?6, until = ?4 WHERE rowid = ({last}) AND version != ?6", rows
        )

    def runs(self, owners: tuple[str, str], epoch: int, at: int) -> Iterator[Run]:
        """Those of an epoch, and all that began after a moment. The newest come first."""
        query = """SELECT path, since, under, version, until FROM runs
            WHERE owner IN (?, ?) AND (epoch = ? OR since > ?) ORDER BY rowid DESC"""
        for path, since, under, version, until in self._db.execute(query, (*map(_raw, owners), epoch, at)):
            yield Run(_text(path), since, _text(under), _text(version), until)

    def end_runs(self, paths: Iterable[str]) -> None:
        """The user has had the last word on these."""
        self._db.executemany(
            "UPDATE runs SET version = ? WHERE path = ?", ((_raw(SETTLED), _raw(path)) for path in paths)
        )

    def keep(self, mark: str, entry: Entry) -> None:
        row = _raw(entry.source), mark, time.time(), entry.size, entry.made, json.dumps(entry)
        self._db.execute("REPLACE INTO earlier VALUES (?, ?, ?, ?, ?, ?)", row)

    def kept(self, mark: str) -> list[Entry]:
        rows = self._db.execute("SELECT source, entry FROM earlier WHERE mark = ?", (mark,))
        return [Entry(*json.loads(entry))._replace(source=_text(source)) for source, entry in rows]

    def move_kept(self, old: str, new: str) -> None:
        """A folder has been renamed."""
        query = """UPDATE OR REPLACE earlier SET source = CAST(?2 || substr(source, length(?1) + 1) AS BLOB)
            WHERE source > ?1 AND source < ?3"""
        self._db.execute(query, (_raw(f"{old}/"), _raw(f"{new}/"), _raw(f"{old}0")))

    def names_of(self, folder: Entry) -> list[str]:
        """The paths at which this folder is the last to have been seen, the latest first."""
        query = "SELECT path FROM folders WHERE identity = ? ORDER BY rowid DESC"
        return [_text(path) for (path,) in self._db.execute(query, (identity_of(folder),))]

    def see_folders(self, folders: Iterable[Entry]) -> dict[str, str]:
        """Returns the paths of those that have been renamed, by their old ones."""
        news = [(one, names) for one in folders if (names := self.names_of(one)[:1]) != [one.source]]
        rows = ((_raw(one.source), identity_of(one)) for one, _ in news)
        self._db.executemany("REPLACE INTO folders VALUES (?, ?)", rows)
        return {names[0]: one.source for one, names in news if names}

    def expire(self, seconds: float, room: int) -> list[str]:
        """Forget the earlier versions that are so old, and the oldest of those that guests made past so many bytes."""
        query = """SELECT source FROM (SELECT *, sum(made * max(size, 65536)) OVER (ORDER BY at DESC) AS total
            FROM earlier) WHERE at < ? OR (made AND total > ?)"""
        rows = self._db.execute(query, (time.time() - seconds, room)).fetchall()
        self._db.executemany("DELETE FROM earlier WHERE source = ?", rows)
        for table in ("runs", "folders"):
            self._db.execute(
                f"DELETE FROM {table} WHERE rowid <= (SELECT max(rowid) FROM {table}) - {_MOST_ROWS}"
            )
        return [_text(source) for (source,) in rows]

    def thin(self, present: Collection[Entry]) -> None:
        """Forget the files that have gone, once they are many."""
        if self._db.execute("SELECT count(*) FROM facts").fetchone()[0] > 2 * len(present) + 100_000:
            known = {stamp for (stamp,) in self._db.execute("SELECT stamp FROM facts")}
            self.learn((), known - {entry.stamp for entry in present})

    def note(self, name: str, value: Any = None) -> Any:
        """Returns what it was, and sets it unless the value is None."""
        row = self._db.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        if value is not None:
            self._db.execute("REPLACE INTO notes VALUES (?, ?)", (name, json.dumps(value)))
        return json.loads(row[0]) if row else None

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None
