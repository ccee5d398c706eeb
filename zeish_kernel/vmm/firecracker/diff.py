"""The files that Firecracker writes a snapshot into."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from zeish_kernel.base.sizes import available_memory, format_size
from zeish_kernel.errors import HostError, SnapshotError
from zeish_kernel.store.layer import data_extents, punch_hole, write_at
from zeish_kernel.vmm.sparse import add_blocks, read_blocks

if TYPE_CHECKING:
    from zeish_kernel.store.layer import Writer
    from zeish_kernel.store.pages import PageWriter
    from zeish_kernel.vmm.pages.free_pages import FreePages

PAGE = 4096
_SHARE_OF_FREE_MEMORY = 4
"""A Diff may take a quarter: other machines may be saving too."""
_LEAST_MARGIN = 1.25
"""Where the disk is no choice."""


class File(NamedTuple):
    """One that both sides use. The host keeps to its descriptor, whatever the VMM does to the name."""

    fd: int
    name: str

    @classmethod
    def inherited(cls, fd: int) -> File:
        """The VMM must be started with this descriptor, and have a /proc."""
        return cls(fd, f"/proc/self/fd/{fd}")

    @classmethod
    def in_folder(cls, folder: Path, name: str) -> File:
        (folder / name).unlink(missing_ok=True)
        return cls(os.open(folder / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), name)


class Diff:
    """A sparse file as large as the guest's memory, whose data is the pages that have changed.

    Firecracker forgets its dirty pages at every snapshot, so they gather here until one is published.
    It also always calls fsync, with the guest paused, which costs nothing on a file in memory.
    """

    file: File
    """Where the next snapshot goes, once `place` has chosen."""

    def __init__(self, folder: Path, size: int, *, inherit: bool) -> None:
        self._folder = folder
        self._size = size
        self._open = contextlib.ExitStack()
        self._in_memory = self._open_in_memory() if inherit else None
        self._used: File | None = None
        self.fds = [self._in_memory.fd] if self._in_memory else []
        """For the VMM to inherit."""

    def place(self, most: int) -> None:
        """Choose memory only if the host can spare the `most` that this Firecracker might write."""
        free = available_memory()
        stays_on_disk = self._used not in (None, self._in_memory)
        if self._in_memory and not stays_on_disk and most * _SHARE_OF_FREE_MEMORY <= free:
            chosen = self._in_memory
        elif self._on_disk:
            chosen = self._on_disk
        elif self._in_memory and most * _LEAST_MARGIN <= free:
            chosen = self._in_memory
        elif self._in_memory:
            raise SnapshotError(
                f"A snapshot may hold {format_size(most)} of this machine's memory twice, "
                f"and the host has only {format_size(free)} free",
                "free some, or put ZEISH_HOME on ext4, XFS or Btrfs, where it can go to the disk instead",
            )
        else:
            raise HostError(
                "This host has no place for a file with 4 KiB holes, which Firecracker's snapshots need",
                "put ZEISH_HOME on ext4, XFS or Btrfs, "
                "or write `never` to /sys/kernel/mm/transparent_hugepage/shmem_enabled",
            )
        if self._used != chosen:
            self._empty(chosen.fd)  # a move that failed may have left pages there, which are stale by now
        if self._used and self._used != chosen:
            for first, data in read_blocks(self._used.fd, self._size, PAGE):
                write_at(chosen.fd, data, first * PAGE)
            self._empty(self._used.fd)
        self.file = self._used = chosen

    def leave_out(self, free: FreePages, writer: PageWriter) -> None:
        """Take out the pages that the paused guest has free. Its next write to one makes it dirty again."""
        import numpy as np

        from zeish_kernel.vmm.pages.free_pages import ranges_of

        fd = self.file.fd
        dirty = [np.arange(start // PAGE, end // PAGE) for start, end in data_extents(fd, 0, self._size)]
        blocks, _ = free.leave_out(writer, np.concatenate([np.empty(0, np.int64), *dirty]))
        for start, end in ranges_of(blocks):
            if not punch_hole(fd, start, end - start):
                raise SnapshotError(
                    "A file of the snapshot takes no holes", "put ZEISH_HOME on ext4, XFS or Btrfs"
                )

    def write_to(self, writer: Writer) -> None:
        for first, data in read_blocks(self.file.fd, self._size, PAGE):
            add_blocks(writer, first, data)

    def clear(self) -> None:
        self._empty(self.file.fd)
        self._used = None

    def close(self) -> None:
        self._open.close()

    def _open_in_memory(self) -> File | None:
        places: list[Callable[[], int]] = [
            lambda: os.memfd_create("zeish-diff"),
            lambda: os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600),
        ]
        for place in places:
            with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
                attempt.callback(os.close, fd := place())
                room = os.fstatvfs(fd)
                fits = not room.f_blocks or room.f_bavail * room.f_frsize >= self._size
                if fits and self._has_page_sized_holes(fd):
                    self._open.push(attempt.pop_all())
                    return File.inherited(fd)
        return None

    @cached_property
    def _on_disk(self) -> File | None:
        file = File.in_folder(self._folder, "diff")
        self._open.callback(os.close, file.fd)
        return file if self._has_page_sized_holes(file.fd) else None

    def _has_page_sized_holes(self, fd: int) -> bool:
        """With huge pages for shared memory, one written page turns 2 MiB into data: the rest false zeros."""
        self._empty(fd)
        # Three pages, because a filesystem may size its next huge page by the write.
        os.pwrite(fd, b"\1" * 3 * PAGE, 0)
        exact = os.lseek(fd, 0, os.SEEK_HOLE) == 3 * PAGE
        self._empty(fd)
        return exact

    def _empty(self, fd: int) -> None:
        os.ftruncate(fd, 0)
        os.ftruncate(fd, self._size)
