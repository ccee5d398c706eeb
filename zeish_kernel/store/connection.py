"""A connection to SQLite whose failures are ours: each has a cause and a cure."""

from __future__ import annotations

import errno
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zeish_kernel.errors import SnapshotError, StoreDamaged

_LOCK_SECONDS = 120
_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
_CURES = {
    sqlite3.SQLITE_BUSY: "end the process that holds it, which may be a suspended one",
    sqlite3.SQLITE_CANTOPEN: "check its permissions, and the limit on open files (`ulimit -n`)",
    sqlite3.SQLITE_READONLY: "check its permissions, and that its disk can be written",
    sqlite3.SQLITE_IOERR: "check its disk's health and free space, and run `zeish check`",
}

Values = Sequence[Any] | Mapping[str, Any]


def damaged(path: Path, fault: object) -> StoreDamaged:
    return StoreDamaged(
        f"The store's database {path} is damaged ({str(fault)[:200]})",
        "nothing has been deleted, so run `zeish check --repair`",
    )


class Rows(list[Any]):
    """A statement's whole result, so that no error comes later."""

    rowcount = 0

    def fetchone(self) -> Any:
        return self[0] if self else None

    def fetchall(self) -> list[Any]:
        return self


class Connection:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._translated():
            uri = f"{path.as_uri()}?mode=rw"
            self._sqlite = sqlite3.connect(uri, timeout=_LOCK_SECONDS, isolation_level=None, uri=True)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError:
            raise
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0)
            if code in _FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            if cure := _CURES.get(code & 0xFF):
                raise SnapshotError(
                    f"The store's database {self.path} can't be used ({error})", cure
                ) from error
            raise damaged(self.path, error) from error
        except UnicodeDecodeError as error:  # SQLite's message quotes a damaged schema
            raise damaged(self.path, error) from error

    @property
    def in_transaction(self) -> bool:
        return self._sqlite.in_transaction

    def execute(self, statement: str, values: Values = ()) -> Rows:
        with self._translated():
            cursor = self._sqlite.execute(statement, values)
            rows = Rows(cursor)
            rows.rowcount = cursor.rowcount
            return rows

    def executemany(self, statement: str, values: Iterable[Values]) -> None:
        with self._translated():
            self._sqlite.executemany(statement, values)

    def executescript(self, script: str) -> None:
        with self._translated():
            self._sqlite.executescript(script)

    def close(self) -> None:
        self._sqlite.close()
