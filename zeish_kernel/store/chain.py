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
from zeish_kernel.store.layer import Index, Writer, write_at

if TYPE_CHECKING:
    from zeish_kernel.store.layer import Numbers

Kind = Literal["memory", "disk"]
_STEP = 4 << 20


class Run(NamedTuple):
    """Neighbouring blocks that are neighbours in one file too. An `offset` of 0 means zeros."""

    block: int
    length: int
    fd: int
    offset: int


class Chain:
    """Open layer files, oldest first. They stay readable if the store replaces them meanwhile."""

    def __init__(self, kind: Kind, paths: Sequence[Path]) -> None:
        self.kind = kind
        self.block_size = pages.PAGE if kind == "memory" else qcow2.CLUSTER
        self._fds: list[int] = []
        try:
            for path in paths:
                self._fds.append(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
        except OSError:
            self.close()
            raise

    @cached_property
    def indexes(self) -> list[Index]:
        read = pages.read_index if self.kind == "memory" else qcow2.read_index
        return [read(fd) for fd in self._fds]

    def blocks(self) -> Numbers:
        """Every block that some layer holds, ascending."""
        return np.flatnonzero(self._mask([index.blocks for index in self.indexes]))

    def _mask(self, marked: Sequence[Numbers]) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        every = (*marked, *(index.blocks for index in self.indexes))
        mask = np.zeros(max((int(blocks.max()) + 1 for blocks in every if len(blocks)), default=0), bool)
        for blocks in marked:
            mask[blocks] = True
        return mask

    def runs(self, wanted: Numbers | None = None) -> Iterator[Run]:
        """Where the newest copy of each wanted block is. One that no layer holds comes as zeros."""
        needed = self._mask([index.blocks for index in self.indexes] if wanted is None else [wanted])
        for fd, index in zip(reversed(self._fds), reversed(self.indexes), strict=True):
            hit = needed[index.blocks]
            needed[index.blocks] = False
            yield from self._join(index.blocks[hit], index.offsets[hit], fd)
        absent = np.flatnonzero(needed)
        yield from self._join(absent, np.zeros_like(absent), -1)

    def _join(self, blocks: Numbers, offsets: Numbers, fd: int) -> Iterator[Run]:
        if not len(blocks):
            return
        expected = np.where(offsets[:-1], offsets[:-1] + self.block_size, 0)
        breaks = (np.diff(blocks) != 1) | (offsets[1:] != expected)
        breaks |= blocks[1:] % (_STEP // self.block_size) == 0
        starts = np.concatenate([[0], np.flatnonzero(breaks) + 1])
        lengths = np.diff(starts, append=len(blocks))
        columns = blocks[starts].tolist(), lengths.tolist(), offsets[starts].tolist()
        for block, length, offset in zip(*columns, strict=True):
            yield Run(block, length, fd, offset)

    def read(self, run: Run) -> bytes:
        size = run.length * self.block_size
        # QEMU leaves a file's last cluster short when its end was never written.
        return (os.pread(run.fd, size, run.offset) if run.offset else b"").ljust(size, b"\0")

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
                    copied = os.copy_file_range(run.fd, fd, size, run.offset, place)
                if copied < size:
                    write_at(fd, self.read(run), place)
            elif wanted is not None:
                write_at(fd, bytes(size), place)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def __enter__(self) -> Chain:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
