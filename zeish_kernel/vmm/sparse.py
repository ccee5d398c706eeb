"""Changed blocks, from a sparse file into a layer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from zeish_kernel.store.layer import data_extents

if TYPE_CHECKING:
    from zeish_kernel.store.layer import Writer

_STEP = 1 << 20


def read_blocks(fd: int, size: int, block_size: int) -> Iterator[tuple[int, bytes]]:
    """The number of a first block and a run of whole blocks, for all the data in the first `size` bytes.

    Each block comes once and in order, whatever the file's other writer does meanwhile.
    """
    done = 0
    for start, end in data_extents(fd):
        start = max(done, start - start % block_size)
        done = max(done, min(end, size) + -min(end, size) % block_size)
        for offset in range(start, done, _STEP):
            length = min(_STEP, done - offset)
            yield offset // block_size, os.pread(fd, length, offset).ljust(length, b"\0")
        if done >= size:
            return


def add_blocks(writer: Writer, first: int, data: bytes) -> None:
    """Add a run of blocks. Those that hold only zeros take no room."""
    size = writer.block_size
    zeros = bytes(size)
    start = 0
    for is_zero, run in groupby(data.startswith(zeros, offset) for offset in range(0, len(data), size)):
        end = start + len(list(run))
        if is_zero:
            writer.add_zeros(first + start, end - start)
        else:
            writer.add(first + start, memoryview(data)[start * size : end * size])
        start = end
