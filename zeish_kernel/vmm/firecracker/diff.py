"""The file that Firecracker writes Diff snapshots into."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from zeish_kernel.errors import HostError
from zeish_kernel.vmm.firecracker.changes import add_blocks, read_blocks

if TYPE_CHECKING:
    from zeish_kernel.store.layer import Writer

PAGE = 4096


class Diff:
    """A nameless sparse file as large as the guest's memory, whose data is the pages that have changed.

    Firecracker forgets its dirty pages at every snapshot, so they gather here until one is published.
    It also always calls fsync, with the guest paused, which costs nothing on a file in memory.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self._size = size
        self.fd = _open(folder, size)

    def write_to(self, writer: Writer) -> None:
        for first, data in read_blocks(self.fd, self._size, PAGE):
            add_blocks(writer, first, data)

    def clear(self) -> None:
        os.ftruncate(self.fd, 0)
        os.ftruncate(self.fd, self._size)

    def close(self) -> None:
        os.close(self.fd)


def _open(folder: Path, size: int) -> int:
    places: list[Callable[[], int]] = [
        lambda: os.memfd_create("zeish-diff"),
        lambda: os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600),
        lambda: os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600),
    ]
    for place in places:
        try:
            fd = place()
        except OSError:
            continue
        if _has_page_sized_holes(fd, size):
            return fd
        os.close(fd)
    raise HostError(
        "This host has no place for a file with 4 KiB holes, which Firecracker's snapshots need",
        "write `never` to /sys/kernel/mm/transparent_hugepage/shmem_enabled",
    )


def _has_page_sized_holes(fd: int, size: int) -> bool:
    """With huge pages for shared memory, one written page turns 2 MiB into data: the rest false zeros."""
    try:
        room = os.fstatvfs(fd)
        if room.f_blocks and room.f_bavail * room.f_frsize < size:
            return False
        os.ftruncate(fd, size)
        # Three pages, because a filesystem may size its next huge page by the write.
        os.pwrite(fd, b"\1" * 3 * PAGE, 0)
        exact = os.lseek(fd, 0, os.SEEK_HOLE) == 3 * PAGE
        os.ftruncate(fd, 0)
        os.ftruncate(fd, size)
    except OSError:
        return False
    return exact
