"""A `Disk` shows a chain of qcow2 layers as one raw file, to a VMM that can't read the chain itself."""

from abc import ABC, abstractmethod
from pathlib import Path

FILE = "disk"
"""The raw file, in the machine's folder."""


class Disk(ABC):
    def __init__(self, folder: Path, layers: list[str], size: int) -> None:
        self.folder = folder
        self.layers = layers
        self.size = size

    @abstractmethod
    async def start(self) -> None:
        """Make `FILE`. After a failure the caller calls `stop`."""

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
