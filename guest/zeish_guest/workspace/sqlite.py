"""SQLite's databases. One that is open, or has crashed, lies in a file and its journal, and crosses as one file."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator

WAL, ROLLBACK = "-wal", "-journal"
JOURNALS = (WAL, ROLLBACK, "-shm")
SMALLEST_PAGE = 512
_MAGIC = b"SQLite format 3\0"
_BUSY_OR_LOCKED = 5, 6


def busy() -> OSError:
    """The error of a file that holds no one state just now, or must not be written to."""
    return OSError(errno.EBUSY, "it is in use")


def without_waiting(path: str, flags: int) -> int:
    """An opener for what may be a pipe by now."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _start(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0, opener=without_waiting) as file:
            return file.read(len(_MAGIC))
    except OSError:
        return None


def is_database(path: str) -> bool:
    """A new one is empty until its first commit."""
    start = _start(path)
    return start == _MAGIC or (start == b"" and os.path.exists(path + ROLLBACK))


def database_of(journal: str) -> str | None:
    return path if journal.endswith(JOURNALS) and is_database(path := journal.rpartition("-")[0]) else None


def journals_of(path: str) -> list[str]:
    return [path + end for end in JOURNALS if os.path.lexists(path + end)] if is_database(path) else []


def log_word(log: os.stat_result | None) -> str:
    """What changes with a write-ahead log. A reader leaves an empty one."""
    return f"{log.st_size:x}-{log.st_mtime_ns:x}" if log and log.st_size else ""


@contextlib.contextmanager
def whole(path: str, scratch: str) -> Iterator[str]:
    """A file that has all that is committed, and nothing else. The caller checks that `path` hasn't changed since.

    SQLite recovers a copy, as opening the original could change it. A journal gets its header before the
    database is written to, and loses it at the commit.
    """
    if not (_start(path + WAL) or (_start(path + ROLLBACK) or b"\0")[0]):
        yield path
        return
    import sqlite3

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for end in ("", WAL, ROLLBACK):
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(path + end, f"{folder}/db{end}")
        try:
            with contextlib.closing(sqlite3.connect(f"{folder}/db")) as copy:
                copy.execute("PRAGMA schema_version").fetchall()
        except sqlite3.Error:
            raise busy() from None
        yield f"{folder}/db"


def overwrite(path: str, source: str) -> None:
    """Give a database another's content in one transaction, which its open connections then see."""
    import sqlite3

    def give_up_if_locked(status: int, left: int, pages: int) -> None:
        if status in _BUSY_OR_LOCKED:
            raise busy()

    try:
        with (
            contextlib.closing(sqlite3.connect(source)) as new,
            contextlib.closing(sqlite3.connect(path, timeout=0.2)) as old,
        ):
            new.backup(old, progress=give_up_if_locked)
            old.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # or a close would count as one more change
    except sqlite3.Error:
        raise busy() from None
