"""What memory layers and disk layers have in common: numbered blocks at offsets in a file."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Numbers = NDArray[np.int64]


class Index(NamedTuple):
    blocks: Numbers
    """Ascending."""
    offsets: Numbers
    """Where each block is in the file, or 0 for a block of zeros."""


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


def data_extents(fd: int) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch of a sparse file that isn't a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end
