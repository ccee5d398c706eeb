"""The store's SQLite file. Its write lock is the store's lock, and dies with the process that holds it."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from zeish_kernel.base.locks import locked
from zeish_kernel.errors import SnapshotError
from zeish_kernel.store import schema
from zeish_kernel.store.connection import Connection, damaged
from zeish_kernel.store.schema import FORMAT

_CHECK_THREAD = bool(os.environ.get("ZEISH_TEST_CHECKS"))
_ANY_LAYER = "SELECT 1 FROM layers LIMIT 1"


def format_of(connection: Connection) -> int:
    found = int(connection.execute("PRAGMA user_version")[0][0])
    if not 0 <= found < 256:
        raise damaged(connection.path, f"no release has format {found}")
    if found > FORMAT:
        raise SnapshotError(f"The store at {connection.path} has format {found}", "upgrade zeish-kernel")
    return found


class _Thread(threading.local):
    connection: Connection | None = None
    inode = 0


class Database:
    """One connection for each thread. The file is checked, or made, at its first use.

    A repair puts a new file in its place, and each thread then moves to that.
    """

    def __init__(
        self,
        path: Path,
        on_open: Callable[[], None],
        has_files: Callable[[], bool],
        before_upgrade: Callable[[], None],
    ) -> None:
        """If `has_files`, the store has held snapshots, so a missing or empty database is no new one."""
        self.path = path
        self.lock = path.with_suffix(".lock")
        """Held while the file is made, upgraded or replaced."""
        self._on_open = on_open
        self._has_files = has_files
        self._before_upgrade = before_upgrade
        self._thread = _Thread()
        self._opening = threading.RLock()
        self._opened = False

    def open(self) -> None:
        with self._opening:
            if self._opened:
                return
            self._opened = True
            try:
                self._on_open()
            except BaseException:
                self._opened, self._thread.connection = False, None
                raise

    @property
    def connection(self) -> Connection:
        if _CHECK_THREAD and asyncio._get_running_loop():
            raise RuntimeError("The store may wait for its lock, so an event loop must use `Store.call`.")
        thread = self._thread
        if not thread.connection:
            self.open()
        if not thread.connection or (not thread.connection.in_transaction and self._replaced()):
            thread.connection = None
            thread.connection, thread.inode = self._connect()
        return thread.connection

    def _inode(self) -> int:
        """0 for a file that is missing or empty."""
        try:
            stat = self.path.stat()
        except FileNotFoundError:
            return 0
        return stat.st_ino if stat.st_size else 0

    def _replaced(self) -> bool:
        return self._inode() != self._thread.inode

    def _connect(self) -> tuple[Connection, int]:
        with locked(self.lock):
            # SQLite would take an empty file for a new database, and delete the log beside it.
            if not self._inode():
                if self._has_files():
                    raise damaged(self.path, "it is empty" if self.path.exists() else "it is missing")
                self.path.touch(0o600)
            connection = Connection(self.path)
            found = format_of(connection)
            if found < FORMAT:
                self._before_upgrade()
                # From format 2 on, the mirror tells a database that has been emptied.
                if found < 2 and self._has_files() and not (found and connection.execute(_ANY_LAYER)):
                    raise damaged(self.path, "it names none of the stored files")
                connection.executescript(schema.upgrade(found))
            connection.executescript(
                f"PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY; {schema.TRIGGERS}"
            )
            return connection, self._inode()

    @contextmanager
    def transaction(self, *, durable: bool = False) -> Iterator[Connection]:
        """Hold the store's lock. Only a `durable` commit may be followed by deleting files."""
        connection = self.connection
        if connection.in_transaction:
            yield connection
            return
        try:
            while True:
                connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                connection.execute("BEGIN IMMEDIATE")
                if not self._replaced():
                    break
                connection.execute("ROLLBACK")
                connection = self.connection
            yield connection
            connection.execute("COMMIT")
        finally:
            if connection.in_transaction:
                with contextlib.suppress(SnapshotError, OSError):
                    connection.execute("ROLLBACK")
