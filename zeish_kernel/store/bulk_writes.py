"""Writes a file's large pieces through the page cache or past it, whichever is faster on this host just now.

The cache is, unless its pages are slow to get: on a virtual host that gives its free memory back,
or when few are free.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from zeish_kernel.store.layer import write_at

LARGE = 1 << 20
_SLOW = 1e-9
"""Seconds a byte. A cache that is faster is never passed by."""
_NEWEST_WEIGHT = 0.2
_LOOK_AGAIN = 64


class BulkWrites:
    def __init__(self, path: Path, fd: int) -> None:
        self._path = path
        self._cached = fd
        self._direct: int | None = None
        self._costs = {fd: 0.0}
        """Recent seconds a byte, by descriptor."""
        self._count = 0

    def write(self, data: memoryview, offset: int) -> None:
        """`data` lies at the start of a page in memory, and so does `offset` in the file."""
        fd = self._cached if self._costs[self._cached] <= _SLOW else self._faster_way()
        began = time.perf_counter()
        try:
            write_at(fd, data, offset)
        except OSError:
            if fd == self._cached:
                raise
            del self._costs[fd]  # the filesystem wants another alignment, or the cache will say what is wrong
            return write_at(self._cached, data, offset)
        self._costs[fd] += _NEWEST_WEIGHT * ((time.perf_counter() - began) / len(data) - self._costs[fd])

    def _faster_way(self) -> int:
        """Now and then the other, in case that has changed."""
        self._count += 1
        if self._direct is None:
            self._direct = -1
            with contextlib.suppress(OSError):
                self._direct = os.open(self._path, os.O_WRONLY | os.O_DIRECT)
                self._costs[self._direct] = 0
        ways = sorted(self._costs, key=self._costs.__getitem__)
        return ways[0 if self._count % _LOOK_AGAIN else -1]

    def close(self) -> None:
        if self._direct is not None and self._direct >= 0:
            os.close(self._direct)
