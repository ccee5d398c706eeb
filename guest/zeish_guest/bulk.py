"""Writes a large file past the page cache, which is faster and keeps it out of the memory's snapshots."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
from collections.abc import Iterable

CACHED = 32 << 20
"""A file's start goes through the cache all the same, so that a small one is quick to read."""
_BLOCK = 2 << 20


def write(fd: int, pieces: Iterable[memoryview]) -> None:
    """Fill a new file."""
    block, held, written = memoryview(mmap.mmap(-1, _BLOCK)), 0, 0
    for rest in pieces:
        while rest:
            count = min(len(rest), _BLOCK - held)
            block[held : held + count], rest = rest[:count], rest[count:]
            held += count
            if held == _BLOCK:
                _write(fd, block, direct=written >= CACHED)
                held, written = 0, written + _BLOCK
    _write(fd, block[:held], direct=False)


def _write(fd: int, data: memoryview, *, direct: bool) -> None:
    with contextlib.suppress(OSError):  # not every filesystem can
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
    while data:
        data = data[os.write(fd, data) :]
