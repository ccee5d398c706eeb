"""SQLite's databases, whose content is spread over a file and its journal while they are open, or after a crash."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import struct

WAL, ROLLBACK = "-wal", "-journal"
COMPANIONS = (WAL, ROLLBACK, "-shm")
SMALLEST_PAGE = 512
_MAGIC = b"SQLite format 3\0"
_LOCK = struct.Struct("hhqqi4x")
_SHARED_BYTES = 0x40000002, 510


class Busy(Exception):
    """The files hold no one state of the database just now."""


def _start(path: str) -> bytes | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return file.read(len(_MAGIC))
    except OSError:
        return None


def is_database(path: str) -> bool:
    """A new one is empty until its first commit."""
    start = _start(path)
    return start == _MAGIC or (start == b"" and os.path.exists(path + ROLLBACK))


def database_of(path: str) -> str | None:
    """If this is the journal or the shared memory of a database, that one's path."""
    if path.endswith(COMPANIONS) and is_database(database := path.rpartition("-")[0]):
        return database
    return None


def is_whole(path: str) -> bool:
    """Whether the file alone holds all that is committed, and nothing else. Raises `Busy`."""
    if (log := _start(path + WAL)) is not None:
        return not log
    journal = _start(path + ROLLBACK)
    # SQLite gives a journal its header before it writes to the database, and clears it to commit.
    hot = bool(journal and journal[0])
    if (hot or journal is None) and _is_locked(path):
        raise Busy
    return not hot


def _is_locked(path: str) -> bool:
    with open(path, "rb") as file:
        found = fcntl.fcntl(file, fcntl.F_GETLK, _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, *_SHARED_BYTES, 0))
    return bool(_LOCK.unpack(found)[0] != fcntl.F_UNLCK)


def copy_whole(path: str, to: str) -> bool:
    """Have SQLite recover a copy, as opening the original would take locks from the user's code.

    Returns whether it could. The caller must check that the originals haven't changed meanwhile.
    """
    try:
        import sqlite3
    except ImportError:
        return False
    try:
        shutil.copyfile(path, to)
        for suffix in (WAL, ROLLBACK):
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(path + suffix, to + suffix)
        with contextlib.closing(sqlite3.connect(to)) as copy:
            copy.execute("PRAGMA schema_version").fetchall()
    except (OSError, sqlite3.Error):
        return False
    return not (_start(to + WAL) or _start(to + ROLLBACK))
