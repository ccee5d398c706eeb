"""A disk for hosts without FUSE: a private raw file, filled by reflink where possible, else by a sparse copy.

Nothing reports which clusters the guest wrote, so a capture hashes every cluster that holds data.
"""

import asyncio
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from xxhash import xxh3_128_intdigest as digest

from zeish_kernel.store.chain import Chain
from zeish_kernel.store.qcow2 import CLUSTER, Qcow2Writer
from zeish_kernel.vmm.disks.disk import FILE, Disk, open_file
from zeish_kernel.vmm.sparse import read_blocks

_FICLONE = 0x40049409
_ZEROS = digest(bytes(CLUSTER))

Hashes = dict[int, int]
"""By cluster number. A cluster of zeros has no entry."""


class RawDisk(Disk):
    def __init__(self, folder: Path, layers: list[str], size: int) -> None:
        super().__init__(folder, layers, size)
        self._fd = -1
        self._frozen = -1
        self._saved: Hashes | None = None
        self._captured: Hashes | None = None

    async def start(self) -> None:
        await asyncio.to_thread(self._fill)
        self._fd = open_file(self.folder)

    def _fill(self) -> None:
        fd = os.open(self.folder / FILE, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.ftruncate(fd, self.size)
            # This is copy_file_range, which shares the layers' blocks on a filesystem that has reflink.
            with _chain(self.folder, self.layers) as chain:
                chain.write_flat(fd)
        finally:
            os.close(fd)

    async def capture(self, target: Path) -> None:
        self._thaw()
        self._frozen = await asyncio.to_thread(_reflink, self._fd, self.folder)
        if self._frozen < 0:
            await asyncio.to_thread(self._save, self._fd, target)

    async def finish(self, target: Path) -> None:
        if self._frozen >= 0:
            try:
                await asyncio.to_thread(self._save, self._frozen, target)
            finally:
                self._thaw()

    def _save(self, fd: int, target: Path) -> None:
        if self._saved is None:
            self._saved = _hash_layers(self.folder, self.layers)
        self._captured = _write_changes(fd, self.size, self._saved, target)

    def _thaw(self) -> None:
        if self._frozen >= 0:
            os.close(self._frozen)
            self._frozen = -1

    async def settle(self) -> None:
        self._saved = self._captured

    async def stop(self) -> None:
        self._thaw()
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def salvage(folder: Path, layers: list[str], size: int, target: Path) -> None:
    fd = open_file(folder)
    try:
        _write_changes(fd, size, _hash_layers(folder, layers), target)
    finally:
        os.close(fd)


def _reflink(fd: int, folder: Path) -> int:
    """A nameless copy that shares the blocks of `fd`, or -1 where the filesystem can't make one."""
    copy = -1
    try:
        copy = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
        fcntl.ioctl(copy, _FICLONE, fd)
    except OSError:
        if copy >= 0:
            os.close(copy)
        return -1
    return copy


def _chain(folder: Path, layers: list[str]) -> Chain:
    return Chain("disk", [folder / layer for layer in layers])


def _clusters(runs: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, memoryview, int]]:
    """The number, content and hash of each cluster that isn't all zeros."""
    for first, data in runs:
        for offset in range(0, len(data), CLUSTER):
            content = memoryview(data)[offset : offset + CLUSTER]
            if (hashed := digest(content)) != _ZEROS:
                yield first + offset // CLUSTER, content, hashed


def _hash_layers(folder: Path, layers: list[str]) -> Hashes:
    with _chain(folder, layers) as chain:
        runs = ((run.block, chain.read(run)) for run in chain.runs() if run.offset)
        return {number: hashed for number, _, hashed in _clusters(runs)}


def _write_changes(fd: int, size: int, before: Hashes, target: Path) -> Hashes:
    now: Hashes = {}
    with Qcow2Writer(target, size) as writer:
        for number, content, hashed in _clusters(read_blocks(fd, size, CLUSTER)):
            now[number] = hashed
            if before.get(number) != hashed:
                writer.add(number, content)
        for number in before.keys() - now.keys():
            writer.add_zeros(number, 1)
        writer.finish()
    return now
