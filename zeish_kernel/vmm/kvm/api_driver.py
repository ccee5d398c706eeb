"""What Firecracker and Cloud Hypervisor have in common: an HTTP API, a raw disk and a link over vsock."""

from __future__ import annotations

import asyncio
import socket
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from zeish_kernel.base import drivers
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.findings import as_sentence
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.errors import HostError
from zeish_kernel.store.records import Hardware, Vmm
from zeish_kernel.vmm.disks import blocks, fuse_disk, serving
from zeish_kernel.vmm.disks.disk import Disk
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.kvm import api, sockets
from zeish_kernel.vmm.launch import Launcher

if TYPE_CHECKING:
    from zeish_kernel.store.pages import PageWriter

LINK_PORT = 1024


class ApiDriver(Driver):
    """The VMM listens on `api.SOCKET` and `sockets.VSOCK`, and its disk is `disk.FILE`."""

    disk: Disk
    """Once started. A `FuseDisk` where the host can serve one, else a `RawDisk`."""

    def __init__(
        self, vmm: Vmm, hardware: Hardware, folder: Path, disk_layers: list[str], launcher: Launcher
    ) -> None:
        super().__init__(vmm, hardware, folder, disk_layers, launcher)
        self.api = api.Api(folder / api.SOCKET, drivers.title(vmm.name))
        self._in_use = asyncio.Lock()  # a thread may be using the machine's files

    @abstractmethod
    async def save(self, memory: PageWriter, disk: Path) -> bytes:
        """`capture`, which nothing cancels or overtakes."""

    @abstractmethod
    async def settle_memory(self) -> None:
        """The memory's part of `settle`."""

    @abstractmethod
    def close_files(self) -> None:
        """The VMM has ended, or never started. It may be called twice."""

    async def launch(
        self, argv: Sequence[str], *, fds: Sequence[int] = (), proc: bool = False, tap_up: bool = False
    ) -> None:
        """Start the disk and the VMM. The options are `Launcher.launch`'s."""
        importing = asyncio.get_running_loop().run_in_executor(None, api.preload)
        # The disk comes first: a jail doesn't see what is mounted after it was made.
        await to_the_end(self._start_disk())
        self.process = await self.launcher.launch(argv, fds=fds, kvm=True, proc=proc, tap_up=tap_up)
        if isinstance(self.disk, fuse_disk.FuseDisk) and self.disk.server:
            # A guest that ran on without its disk would lose every write, and say so only on its console.
            self.disk.server.exited.add_done_callback(lambda _: self.process.kill())
        await importing

    async def _start_disk(self) -> None:
        try:
            self.disk = await serving.serve(self.folder, self.disk_layers, self.hardware.disk, self.launcher)
        except HostError as error:
            from zeish_kernel.vmm.disks.raw_disk import RawDisk

            self.notice = (
                f"Each machine here gets a copy of its disk, as {error.cause}. {as_sentence(error.cure)}"
            )
            self.disk = RawDisk(self.folder, self.disk_layers, self.hardware.disk)
            await self.disk.start()

    async def connect(self) -> socket.socket:
        # The VMM itself gives up on a guest that doesn't accept, after two seconds.
        async with asyncio.timeout(patience(5)):
            return await sockets.connect_vsock(self.folder / sockets.VSOCK, LINK_PORT)

    async def capture(self, memory: PageWriter, disk: Path) -> bytes:
        async with self._in_use:
            return await to_the_end(self.save(memory, disk))

    async def discard(self, extents: list[tuple[int, int]]) -> None:
        async with self._in_use:
            await to_the_end(asyncio.to_thread(self.disk.discard, extents))

    def hold_room(self) -> None:
        blocks.hold_room(self.folder / fuse_disk.TOP)  # a raw disk has no such file

    async def settle(self) -> None:
        async with self._in_use:
            await to_the_end(self._settle())

    async def _settle(self) -> None:
        await self.disk.settle()
        await self.settle_memory()

    async def stop(self) -> None:
        if hasattr(self, "process"):
            await self.process.stop()
        async with self._in_use:
            self.close_files()
            if hasattr(self, "disk"):
                await self.disk.stop()

    @classmethod
    def salvage(cls, folder: Path, disk_layers: list[str], size: int, disk: Path) -> None:
        serving.salvage(folder, disk_layers, size, disk)
