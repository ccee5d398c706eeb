"""Disk layers: the plain subset of qcow2, version 3, with 64 KiB clusters.

Only the cluster tables are ever read. A qcow2 header can name any host file, so no tool that obeys one
is given a file that a VMM wrote.
"""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import TYPE_CHECKING

from zeish_kernel.store import layer_files

if TYPE_CHECKING:
    from zeish_kernel.store.layer import Index

CLUSTER = 1 << 16
_PER_TABLE = CLUSTER // 8
_PER_REFCOUNT_BLOCK = CLUSTER // 2
_HEADER = struct.Struct(">4sIQIIQIIQQIIQQQQII")
_MAGIC = b"QFI\xfb"
_COPIED = 1 << 63
_COMPRESSED = 1 << 62
_ZERO = 1
_OFFSET = 0x00FF_FFFF_FFFF_FE00
_MAX_SIZE = 1 << 42  # all that one cluster of first-level table can address


def _ceiling(count: int, unit: int) -> int:
    return -(-count // unit)


class Qcow2Writer:
    """Writes a new layer. Each cluster may be added once, in any order."""

    block_size = CLUSTER

    def __init__(self, path: Path, size: int) -> None:
        assert size <= _MAX_SIZE
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._size = size
        self._tables: dict[int, bytearray] = {}
        self._used = 3  # the header, the first-level table and the refcount table

    def add(self, block: int, data: bytes | memoryview) -> None:
        from zeish_kernel.store.layer import write_at

        count = len(data) // CLUSTER
        write_at(self._fd, data, self._used * CLUSTER)
        for step in range(count):
            self._enter(block + step, (self._used + step) * CLUSTER | _COPIED)
        self._used += count

    def add_zeros(self, block: int, count: int) -> None:
        for step in range(count):
            self._enter(block + step, _ZERO)

    def _enter(self, block: int, entry: int) -> None:
        number, slot = divmod(block, _PER_TABLE)
        if number not in self._tables:
            self._tables[number] = bytearray(CLUSTER)
        struct.pack_into(">Q", self._tables[number], slot * 8, entry)

    def finish(self) -> None:
        from zeish_kernel.store.layer import write_at

        first_level = bytearray(8 * _ceiling(self._size, CLUSTER * _PER_TABLE))
        for number, table in self._tables.items():
            write_at(self._fd, table, self._used * CLUSTER)
            struct.pack_into(">Q", first_level, number * 8, self._used * CLUSTER | _COPIED)
            self._used += 1
        blocks = _ceiling(self._used, _PER_REFCOUNT_BLOCK - 1)
        total = self._used + blocks
        write_at(self._fd, b"\0\1" * total, self._used * CLUSTER)
        places = (cluster * CLUSTER for cluster in range(self._used, total))
        write_at(self._fd, struct.pack(f">{blocks}Q", *places), 2 * CLUSTER)
        write_at(self._fd, first_level, CLUSTER)
        tables = (len(first_level) // 8, CLUSTER, 2 * CLUSTER, 1)
        header = _HEADER.pack(_MAGIC, 3, 0, 0, 16, self._size, 0, *tables, 0, 0, 0, 0, 0, 4, _HEADER.size)
        write_at(self._fd, header, 0)
        os.ftruncate(self._fd, total * CLUSTER)

    def __enter__(self) -> Qcow2Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._fd)


def create_empty(path: Path, size: int) -> None:
    with Qcow2Writer(path, size) as writer:
        writer.finish()


def read_index(fd: int) -> Index:
    import numpy as np

    from zeish_kernel.store.layer import Index

    damaged = layer_files.damaged("A disk layer is damaged")
    header = os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
    magic, version, backing, _, bits, size, crypt, entries, table, *rest = _HEADER.unpack(header)
    incompatible = rest[4]
    length = os.fstat(fd).st_size
    if (magic, version, backing, bits, crypt, incompatible) != (_MAGIC, 3, 0, 16, 0, 0):
        raise damaged
    if entries > _PER_TABLE or table + 8 * entries > length:
        raise damaged
    blocks, offsets = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for number, entry in enumerate(struct.unpack(f">{entries}Q", os.pread(fd, 8 * entries, table))):
        if not entry & _OFFSET:
            continue
        raw = os.pread(fd, CLUSTER, entry & _OFFSET).ljust(CLUSTER, b"\0")
        slots = np.frombuffer(raw, ">u8")
        present = np.flatnonzero(slots & np.uint64(_OFFSET | _ZERO))
        found = slots[present]
        if (found & np.uint64(_COMPRESSED)).any():
            raise damaged
        blocks.append(present + number * _PER_TABLE)
        offsets.append(np.where(found & np.uint64(_ZERO), 0, found & np.uint64(_OFFSET)).astype(np.int64))
    index = Index(np.concatenate(blocks), np.concatenate(offsets))
    if len(index.blocks) and index.blocks[-1] * CLUSTER >= size:
        raise damaged
    return index


def virtual_size(path: Path) -> int:
    with path.open("rb") as file:
        return int(_HEADER.unpack(file.read(_HEADER.size))[5])
