"""How a file's content crosses: only what the other side's file lacks, and as it was at one moment."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

from zeish_guest.workspace import sqlite

BLOCK = 256 * 1024
SMALL = 32 * 1024
"""A file up to this size costs less than a question about it would."""
Sums = Sequence[Sequence[int]]
"""The length and the checksum of each block of a file."""
_TICK = 10_000_000
_LOCK = struct.Struct("hhqqi4x")


def checksum(block: bytes) -> int:
    """CRC-32 alone misses a change to a record that ends in its own."""
    return zlib.crc32(block) << 32 | zlib.adler32(block)


def sums(file: IO[bytes], size: int) -> list[list[int]]:
    blocks = (file.read(min(BLOCK, size - at)) for at in range(0, size, BLOCK))
    return [[len(block), checksum(block)] for block in blocks]


def pieces(file: IO[bytes], size: int, theirs: Sums = ()) -> Iterator[tuple[int, bytes]]:
    """Each part of the first `size` bytes that the other file lacks, with its offset."""
    for index, at in enumerate(range(0, size, BLOCK)):
        if len(block := file.read(wanted := min(BLOCK, size - at))) < wanted:
            raise sqlite.busy()
        length, known = theirs[index] if index < len(theirs) else (0, 0)
        skipped = length if 0 < length <= wanted and checksum(block[:length]) == known else 0
        if skipped < wanted:
            yield at + skipped, block[skipped:]


def outlast_tick(changed: int) -> None:
    """Files' times come from a coarse clock. After this, any write to a file gives it a later one."""
    if 0 < (left := changed + _TICK - time.time_ns()) <= _TICK:
        time.sleep(left / 1e9)


def is_locked(path: str, *, by_readers: bool = True) -> bool:
    """Whether a program holds a lock on it, as DuckDB and HDF5 do, or SQLite in a transaction."""
    if sys.platform != "linux":
        return False
    import fcntl

    with contextlib.suppress(OSError), open(path, "rb") as file:
        asked = _LOCK.pack(fcntl.F_WRLCK if by_readers else fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
        if _LOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK:
            return True
        try:
            fcntl.flock(file, (fcntl.LOCK_EX if by_readers else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextlib.contextmanager
def settled(path: str, file: IO[bytes], size: int, scratch: str) -> Iterator[tuple[IO[bytes], int]]:
    """What to read for an open file of this size, and how much of it. For a database that may be a copy."""
    if size % sqlite.SMALLEST_PAGE or not sqlite.is_database(path):
        yield file, size
        return
    if not os.path.exists(path + sqlite.WAL) and is_locked(path, by_readers=False):
        raise sqlite.busy()
    with sqlite.whole(path, scratch) as whole, contextlib.ExitStack() as stack:
        yield (
            (file, size)
            if whole == path
            else (stack.enter_context(open(whole, "rb")), os.stat(whole).st_size)
        )


def spool(scratch: str) -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(8 << 20, dir=scratch)


class Patch:
    """Pieces that wait in a spool until all have come, so that a broken transfer changes nothing."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self.pieces: list[tuple[int, int, int]] = []
        self.size = 0

    def add(self, offset: int, data: bytes) -> None:
        """The last piece says where the file ends, and may be empty."""
        if data:
            self.pieces.append((offset, self._spool.tell(), len(data)))
            self._spool.write(data)
        self.size = offset + len(data)

    def write_to(self, fd: int) -> None:
        """On top of what the file holds."""
        end = -1
        for offset, at, length in self.pieces:
            self._spool.seek(at)
            if offset != end:
                os.lseek(fd, offset, os.SEEK_SET)
            data, end = self._spool.read(length), offset + length
            while data:
                data = data[os.write(fd, data) :]
        if os.lseek(fd, 0, os.SEEK_END) != self.size:
            os.ftruncate(fd, self.size)
