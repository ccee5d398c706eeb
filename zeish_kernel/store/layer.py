"""What memory layers and disk layers have in common: numbered blocks at offsets in a file."""

from __future__ import annotations

import ctypes
import errno
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Numbers = NDArray[np.int64]

_PUNCH_HOLE_KEEP_SIZE = 3
_libc = ctypes.CDLL(None)


class Index(NamedTuple):
    blocks: Numbers
    """Ascending."""
    offsets: Numbers
    """Where each block is in the file, or 0 for a block of zeros."""
    frames: Numbers | None = None
    """If it is compressed: see `compressed.py`."""


class Writer(Protocol):
    block_size: int

    def add(self, block: int, data: bytes | memoryview) -> None: ...

    def add_zeros(self, block: int, count: int) -> None: ...

    def finish(self) -> None: ...


def write_at(fd: int, data: bytes | bytearray | memoryview, offset: int) -> None:
    """Write all of `data`. A disk that fills part-way raises, where `pwrite` alone would come up short."""
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


def punch_hole(fd: int, start: int, size: int) -> bool:
    """Free a part of a file, which then reads as zeros. Returns whether the filesystem could."""
    return not _libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(start), ctypes.c_int64(size))


def data_extents(fd: int, start: int = 0, limit: int = sys.maxsize) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch of a sparse file that isn't a hole, between these offsets."""
    while True:
        try:
            start = os.lseek(fd, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if start >= limit:
            return
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, min(end, limit)
        start = end
