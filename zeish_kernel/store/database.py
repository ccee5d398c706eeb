"""The store's SQLite file. Its write lock is the store's lock, and dies with the process that holds it."""

import asyncio
import contextlib
import errno
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from zeish_kernel.base.locks import locked
from zeish_kernel.errors import SnapshotError

FORMAT = 1
_CHECK_THREAD = bool(os.environ.get("ZEISH_TEST_CHECKS"))

_SCHEMA = """
-- A layer's id stands for the content of its whole chain. Compaction changes `parent` and `file` only.
-- `boot` is the host's boot id until the file is known to be on disk.
CREATE TABLE layers (
    id TEXT PRIMARY KEY, kind TEXT NOT NULL, parent TEXT, file TEXT NOT NULL, bytes INTEGER NOT NULL,
    boot TEXT, digest TEXT);
CREATE TABLE nodes (
    id TEXT PRIMARY KEY, parent TEXT, created REAL NOT NULL, memory TEXT, disk TEXT NOT NULL,
    manifest TEXT NOT NULL, attachment TEXT);
CREATE TABLE states (node TEXT PRIMARY KEY REFERENCES nodes ON DELETE CASCADE, state BLOB NOT NULL);
CREATE TABLE refs (
    serial INTEGER PRIMARY KEY AUTOINCREMENT, scope TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,
    node TEXT NOT NULL REFERENCES nodes ON DELETE CASCADE, owner TEXT NOT NULL, used REAL NOT NULL);
CREATE INDEX refs_by_name ON refs (scope, kind, name);
CREATE INDEX refs_by_node ON refs (node);
-- Nodes that a live process is using.
CREATE TABLE pins (owner TEXT NOT NULL, node TEXT NOT NULL REFERENCES nodes ON DELETE CASCADE);
CREATE TABLE scopes (id TEXT PRIMARY KEY, path TEXT NOT NULL, identity TEXT, current INTEGER NOT NULL);
-- What a kernel leaves for the one that restarts it.
CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT NOT NULL, used REAL NOT NULL);
"""


class Database:
    """One connection for each thread. The file is checked, or made, at its first use."""

    def __init__(self, path: Path, on_open: Callable[[], None]) -> None:
        self._path = path
        self._on_open = on_open
        self._local = threading.local()
        self._opening = threading.RLock()
        self._opened = False

    def open(self) -> None:
        with self._opening:
            if self._opened:
                return
            self._opened = True
            try:
                if self._format() != FORMAT:
                    with locked(self._path.with_suffix(".lock")):
                        self._create()
                self._on_open()
            except BaseException:
                self._opened = False
                vars(self._local).pop("connection", None)
                raise

    def _format(self) -> int:
        return int(self.connection.execute("PRAGMA user_version").fetchone()[0]) if self._path.exists() else 0

    def _create(self) -> None:
        found = self._format()
        if found > FORMAT:
            raise SnapshotError(f"The store at {self._path} has format {found}", "upgrade zeish-kernel")
        if found == 0:
            if not self._path.exists():
                self._path.touch(0o600)
            self.connection.executescript(
                f"PRAGMA journal_mode = WAL; BEGIN; {_SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;"
            )

    @property
    def connection(self) -> sqlite3.Connection:
        if _CHECK_THREAD and asyncio._get_running_loop():
            raise RuntimeError("The store may wait for its lock, so an event loop must use `Store.call`.")
        if not hasattr(self._local, "connection"):
            self.open()
        if not hasattr(self._local, "connection"):
            self._local.connection = sqlite3.connect(self._path, timeout=120, isolation_level=None)
            self._local.connection.execute("PRAGMA foreign_keys = ON")
        connection: sqlite3.Connection = self._local.connection
        return connection

    @contextmanager
    def transaction(self, *, durable: bool = False) -> Iterator[sqlite3.Connection]:
        """Hold the store's lock. Only a `durable` commit may be followed by deleting files."""
        connection = self.connection
        if connection.in_transaction:
            yield connection
            return
        try:
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.execute("COMMIT")
        except BaseException as error:
            with contextlib.suppress(sqlite3.OperationalError):  # SQLite rolls some failures back itself
                connection.execute("ROLLBACK")
            if getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
