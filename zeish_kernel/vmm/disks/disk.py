"""A `Disk` shows a chain of qcow2 layers as one raw file, to a VMM that can't read the chain itself."""

import os
import stat
from abc import ABC, abstractmethod
from pathlib import Path

from zeish_kernel.errors import SnapshotDamaged
from zeish_kernel.store.layer import data_extents, punch_hole
from zeish_kernel.store.qcow2 import CLUSTER

FILE = "disk"
"""The raw file, in the machine's folder."""


def open_file(folder: Path, flags: int = os.O_RDONLY) -> int:
    # The VMM may have swapped the file for a link or a pipe.
    place = os.open(folder / FILE, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISREG(os.fstat(place).st_mode):
            raise SnapshotDamaged("The machine's disk is no longer a file", "start afresh with `%vm reset`")
        return os.open(f"/proc/self/fd/{place}", flags)
    finally:
        os.close(place)


class Disk(ABC):
    def __init__(self, folder: Path, layers: list[str], size: int) -> None:
        self.folder = folder
        self.layers = layers
        self.size = size

    @abstractmethod
    async def start(self) -> None:
        """Make `FILE`. After a failure the caller calls `stop`."""

    def discard(self, extents: list[tuple[int, int]]) -> None:
        """Only clusters that hold data are freed, as each counts as changed."""
        fd = open_file(self.folder, os.O_RDWR)
        try:
            for start, length in extents:
                for first, last in data_extents(fd, start, min(self.size, start + length)):
                    if (size := last - last % CLUSTER - (first := first + -first % CLUSTER)) > 0:
                        punch_hole(fd, first, size)
        finally:
            os.close(fd)

    @abstractmethod
    async def capture(self, target: Path) -> None:
        """With the guest paused, take what has changed since `settle`, for a new layer at `target`."""

    async def finish(self, target: Path) -> None:  # noqa: B027
        """Do the part of `capture` that can wait until the guest runs again."""

    @abstractmethod
    async def settle(self) -> None:
        """The last capture was published."""

    @abstractmethod
    async def stop(self) -> None:
        """Leave what was written in the folder, for `salvage`. It may be called twice."""
