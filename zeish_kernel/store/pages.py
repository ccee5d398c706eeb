"""Memory layers: changed pages, packed, with an index at the end.

The file is a header page, the pages, then two arrays of little-endian int64: page numbers, ascending,
and each page's offset, 0 for a page of zeros. Holes carry no meaning, so any copy of the file is whole.

A template's layer is *flat*, so that a VMM can map that very file: the whole memory with each page in its place, a copy
of page 0, the index, and last a footer in place of the header. A cold layer is `compressed.py`'s.
"""

from __future__ import annotations

import mmap
import os
import struct
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from zeish_kernel.store.layer import Index, write_at
from zeish_kernel.store.layer_files import HEADER_LAST, damaged

if TYPE_CHECKING:
    from zeish_kernel.store.layer import Numbers

PAGE = 4096
HEADER = struct.Struct("<8sQQ")
"""The format, how many pages, and where the index is."""
_FOOTER = struct.Struct("<QQ8s")  # a packed layer ends in an offset, which no guest chooses
_MAGIC, COMPRESSED, _FLAT = b"ZEISHPG1", b"ZEISHPZ1", b"ZEISHFL1"

Content = np.ndarray[tuple[int, int], np.dtype[np.uint64]]
"""A row for each page."""
Hashes = np.ndarray[tuple[int], np.dtype[np.void]]


def zeros_apart(size: int) -> mmap.mmap:
    """Room for a large array that is given back whole. From malloc, it would stay behind in a thread's arena."""
    return mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)


def hashes_of(content: Content) -> Hashes:
    return np.frombuffer(b"".join(map(xxh3_128_digest, content)), "V16")  # type: ignore[arg-type]


class PageWriter:
    """Writes a new layer. Each page may be added once, in any order."""

    block_size = PAGE

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._end = PAGE
        self._runs: list[tuple[int, int, int]] = []
        self._scattered: list[Numbers] = []
        self._hash = xxh3_128()
        self.checksum = ""
        """The finished file's, which so needn't be read again."""

    def add(self, block: int, data: bytes | memoryview) -> None:
        """Store whole pages, the first of which has the number `block`."""
        self._runs.append((block, len(data) // PAGE, self._append(data)))

    def add_zeros(self, block: int, count: int) -> None:
        self._runs.append((block, count, 0))

    def add_scattered(self, blocks: Numbers, data: memoryview | None) -> None:
        """Store a page of `data` for each number, or with None a page of zeros."""
        offsets = self._append(data) + PAGE * np.arange(len(blocks)) if data else np.zeros_like(blocks)
        self._scattered.append(np.stack([blocks, offsets]))

    def _append(self, data: bytes | memoryview) -> int:
        offset, self._end = self._end, self._end + len(data)
        self._hash.update(data)
        write_at(self._fd, data, offset)
        return offset

    def finish(self) -> None:
        firsts, counts, starts = np.array(self._runs, np.int64).reshape(-1, 3).T
        steps = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        starts = np.repeat(starts, counts)
        index = np.stack([np.repeat(firsts, counts) + steps, np.where(starts, starts + steps * PAGE, 0)])
        index = np.concatenate([index, *self._scattered], axis=1)
        index = index[:, np.argsort(index[0], kind="stable")]
        header = HEADER.pack(_MAGIC, index.shape[1], self._end).ljust(PAGE, b"\0")
        self._append(index.astype("<i8").tobytes())
        write_at(self._fd, header, 0)
        self._hash.update(header)
        self.checksum = HEADER_LAST + self._hash.hexdigest()

    def __enter__(self) -> PageWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._fd)


def finish_flat(fd: int, index: Index) -> None:
    """Make a layer of a file that has these pages in their places, and the memory's size."""
    end = os.fstat(fd).st_size
    offsets = np.where(index.offsets, np.where(index.blocks, index.blocks * PAGE, end), 0)
    trailer = os.pread(fd, PAGE, 0) + np.stack([index.blocks, offsets]).astype("<i8").tobytes()
    trailer += bytes(-(len(trailer) + _FOOTER.size) % PAGE) + _FOOTER.pack(len(offsets), end + PAGE, _FLAT)
    write_at(fd, trailer, end)


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return _outline(file.fileno())[0] == COMPRESSED


def _outline(fd: int) -> tuple[bytes, int, int]:
    footer = os.pread(fd, _FOOTER.size, max(os.fstat(fd).st_size - _FOOTER.size, 0))
    if len(footer) == _FOOTER.size and footer.endswith(_FLAT):
        count, offset, _ = _FOOTER.unpack(footer)
        return _FLAT, count, offset
    return HEADER.unpack(os.pread(fd, HEADER.size, 0).ljust(HEADER.size, b"\0"))


def read_index(fd: int) -> Index:
    magic, count, offset = _outline(fd)
    end = offset + 16 * count
    rest = os.fstat(fd).st_size - end
    if magic not in (_MAGIC, COMPRESSED, _FLAT) or (count and (rest if magic == _MAGIC else rest < 0)):
        raise damaged("A memory layer is damaged")
    blocks, offsets = np.frombuffer(os.pread(fd, 16 * count, offset), "<i8").reshape(2, -1)
    frames = np.frombuffer(os.pread(fd, rest, end), "<i8", rest // 8) if magic == COMPRESSED else None
    return Index(blocks, offsets, frames)
