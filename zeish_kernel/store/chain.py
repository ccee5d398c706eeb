"""Reading a stack of layers as one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from zeish_kernel.store import pages, qcow2
from zeish_kernel.store.layer import Index, Writer, data_extents, punch_hole, write_at

if TYPE_CHECKING:
    from zeish_kernel.store.compressed import Reader
    from zeish_kernel.store.layer import Numbers

Kind = Literal["memory", "disk"]
_STEP = 4 << 20


class Run(NamedTuple):
    """Neighbouring blocks that are neighbours in one file too. An `offset` of 0 means zeros."""

    block: int
    length: int
    layer: int
    """Its place in the chain."""
    offset: int


class Chain:
    """Layer files, oldest first. One is open at a time, as a chain can be longer than the limit on open files."""

    def __init__(self, kind: Kind, paths: Sequence[Path]) -> None:
        self.kind = kind
        self.block_size = pages.PAGE if kind == "memory" else qcow2.CLUSTER
        self.paths = paths
        self._open: tuple[int, int] | None = None
        self._reader: Reader | None = None

    def _fd(self, layer: int) -> int:
        if not self._open or self._open[0] != layer:
            self.close()
            self._open = layer, os.open(self.paths[layer], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        return self._open[1]

    @cached_property
    def indexes(self) -> list[Index]:
        read = pages.read_index if self.kind == "memory" else qcow2.read_index
        return [read(self._fd(layer)) for layer in range(len(self.paths))]

    def blocks(self) -> Numbers:
        """Every block that some layer holds, ascending."""
        return np.flatnonzero(self._mask([index.blocks for index in self.indexes]))

    def _mask(self, marked: Sequence[Numbers]) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        every = (*marked, *(index.blocks for index in self.indexes))
        mask = np.zeros(max((int(blocks.max()) + 1 for blocks in every if len(blocks)), default=0), bool)
        for blocks in marked:
            mask[blocks] = True
        return mask

    def runs(self, wanted: Numbers | None = None, *, bounded: bool = True) -> Iterator[Run]:
        """Where the newest copy of each wanted block is. One that no layer holds comes as zeros.

        A `bounded` run is small enough to read at once.
        """
        needed = self._mask([index.blocks for index in self.indexes] if wanted is None else [wanted])
        for layer, index in reversed(list(enumerate(self.indexes))):
            hit = needed[index.blocks]
            needed[index.blocks] = False
            yield from self._join(index.blocks[hit], index.offsets[hit], layer, bounded)
        absent = np.flatnonzero(needed)
        yield from self._join(absent, np.zeros_like(absent), -1, bounded)

    def _join(self, blocks: Numbers, offsets: Numbers, layer: int, bounded: bool) -> Iterator[Run]:
        if not len(blocks):
            return
        expected = np.where(offsets[:-1], offsets[:-1] + self.block_size, 0)
        breaks = (np.diff(blocks) != 1) | (offsets[1:] != expected)
        if bounded:
            breaks |= blocks[1:] % (_STEP // self.block_size) == 0
        starts = np.concatenate([[0], np.flatnonzero(breaks) + 1])
        lengths = np.diff(starts, append=len(blocks))
        columns = blocks[starts].tolist(), lengths.tolist(), offsets[starts].tolist()
        for block, length, offset in zip(*columns, strict=True):
            yield Run(block, length, layer, offset)

    def _is_compressed(self, run: Run) -> bool:
        return self.indexes[run.layer].frames is not None

    def read(self, run: Run) -> bytes:
        size = run.length * self.block_size
        if run.offset and self._is_compressed(run):
            from zeish_kernel.store.compressed import Reader

            fd = self._fd(run.layer)
            self._reader = self._reader or Reader(self.indexes[run.layer])
            return self._reader.read(fd, size, run.offset)
        # QEMU leaves a file's last cluster short when its end was never written.
        return (os.pread(self._fd(run.layer), size, run.offset) if run.offset else b"").ljust(size, b"\0")

    def read_into(self, run: Run, zeros: memoryview) -> None:
        """From a layer that isn't compressed."""
        if run.offset:
            os.preadv(self._fd(run.layer), [zeros], run.offset)

    def merge_into(self, writer: Writer) -> None:
        """Write one layer that has the effect of all of these."""
        for run in self.runs():
            if run.offset:
                writer.add(run.block, self.read(run))
            else:
                writer.add_zeros(run.block, run.length)
        writer.finish()

    def write_flat(self, fd: int, wanted: Numbers | None = None) -> None:
        """Put blocks at their own places in a flat file: all into an empty one, or `wanted` over old ones."""
        for run in self.runs(wanted):
            place, size = run.block * self.block_size, run.length * self.block_size
            if run.offset:
                copied = 0
                # Linux refuses this between filesystems. Any other error comes again from the plain write.
                with contextlib.suppress(OSError):
                    if not self._is_compressed(run):
                        copied = os.copy_file_range(self._fd(run.layer), fd, size, run.offset, place)
                if copied < size:
                    write_at(fd, self.read(run), place)
            elif wanted is not None and not punch_hole(fd, place, size):
                write_at(fd, bytes(size), place)

    def equals_flat(self, fd: int) -> bool:
        """Whether a flat file has this content: the chain's blocks, and zeros everywhere else."""
        size = self.block_size
        written = [np.arange(start // size, -(-end // size)) for start, end in data_extents(fd)]
        return all(
            os.pread(fd, run.length * size, run.block * size) == self.read(run)
            for run in self.runs(np.concatenate([self.blocks(), *written]))
        )

    def close(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._open = self._reader = None

    def __enter__(self) -> Chain:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
