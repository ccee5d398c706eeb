"""What a VMM must do to run a machine. Each driver's folder has one subclass of `Driver`."""

from __future__ import annotations

import os
import socket
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from zeish_kernel.store.records import Hardware, Vmm
from zeish_kernel.vmm.layout import IMAGE as IMAGE
from zeish_kernel.vmm.layout import INITRAMFS as INITRAMFS
from zeish_kernel.vmm.layout import KERNEL as KERNEL
from zeish_kernel.vmm.layout import MEMORY as MEMORY
from zeish_kernel.vmm.layout import TAP as TAP
from zeish_kernel.vmm.pages.memory import GuestMemory

if TYPE_CHECKING:
    from zeish_kernel.store.pages import PageWriter
    from zeish_kernel.vmm.launch import Launcher, Process

GUEST_MAC = "06:00:0a:00:02:0f"
MAX_STATE = 16 << 20
# With asynchronous page faults, a task sleeps until KVM says that its page has come. No snapshot holds that promise.
KVM_LINUX_OPTIONS = "no-kvmapf"


def read_state(path: Path) -> bytes:
    """The device state that a VMM wrote in its folder."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        return file.read(MAX_STATE)


class Driver(ABC):
    """One VMM process and its helpers.

    When `boot` or `load` is called, `folder/shared` holds `IMAGE`, `MEMORY` and the disk's layers,
    all read-only, and for a boot `KERNEL` and `INITRAMFS`, with `MEMORY` all zeros.
    After any failure the caller calls `stop`.
    """

    isolation: ClassVar[str]
    """One sentence on the boundary that this VMM gives."""

    link_resets: ClassVar[bool] = True
    """Whether each `connect` gives a new stream, which may be dead. Otherwise all are one lasting stream."""

    takes_overlay: ClassVar[bool] = False
    """Whether its `load` applies `memory.overlay`. If not, `MEMORY` always has all of a snapshot's memory."""

    process: Process
    """The VMM itself, once started. Its output is the guest's console."""

    notice = ""
    """Once started, what the user should hear of a thing that this host lacks."""

    def __init__(
        self, vmm: Vmm, hardware: Hardware, folder: Path, disk_layers: list[str], launcher: Launcher
    ) -> None:
        """`disk_layers` are qcow2 files, oldest first, relative to `folder`."""
        self.vmm = vmm
        self.hardware = hardware
        self.folder = folder
        self.disk_layers = disk_layers
        self.launcher = launcher
        self.memory = GuestMemory(folder / MEMORY, hardware.memory, lambda: self.process.pid)

    @classmethod
    @abstractmethod
    def mismatch(cls, saved: Vmm, here: Vmm) -> str | None:
        """Why `here` can't load what `saved` wrote, as a clause that names both sides."""

    @classmethod
    def miscomputes(cls, vmm: Vmm) -> bool:
        """Whether a snapshot's CPU has instructions that this VMM may get wrong. No new machine's has."""
        return False

    @abstractmethod
    async def boot(self, command_line: str) -> None:
        """Start Linux, on a CPU with neither `vmx` nor `svm`. The driver adds what it needs to `command_line`."""

    @abstractmethod
    async def load(self, state: bytes) -> None:
        """Run on from saved device state, mapping `MEMORY` privately."""

    @abstractmethod
    async def connect(self) -> socket.socket:
        """A new non-blocking byte stream to sandboxd, which the caller closes. OSError means try again."""

    def hold_room(self) -> None:
        """Set some of the host's space aside for the disk's next writes, where that can be done.

        A guest writes its journal unasked, and one failed write there ends its filesystem.
        """
        return None

    async def discard(self, extents: list[tuple[int, int]]) -> None:
        """Free the disk's parts that have these starts and lengths, for a VMM that passes no discards on.

        The guest isn't writing to it.
        """
        return None

    def prepare_capture(self) -> None:
        """Import what the first `capture` would. A relay calls it on a thread, while the user reads."""
        return None

    @abstractmethod
    async def capture(self, memory: PageWriter, disk: Path) -> bytes:
        """Pause, save what changed since the last `settle` or the start, resume, and return device state.

        Changed pages go to `memory`, and changed clusters to a new qcow2 file at `disk`. The link is
        quiet. The guest runs again afterwards, whether or not this fails.
        """

    @abstractmethod
    async def settle(self) -> None:
        """The last capture was published. Without this call the next capture holds its changes too."""

    @abstractmethod
    async def stop(self) -> None:
        """End every process at once, and wait for them. It may be called twice."""

    @classmethod
    @abstractmethod
    def salvage(cls, folder: Path, disk_layers: list[str], size: int, disk: Path) -> None:
        """Turn what a stopped machine wrote to its disk since its start into a qcow2 layer at `disk`.

        The folder keeps it too, in case that layer can't be stored.
        """
