"""One Firecracker process, and the disk that is served to it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import log, to_the_end
from zeish_kernel.errors import MachineError, SnapshotError, ZeishError
from zeish_kernel.store.layer import write_at
from zeish_kernel.store.records import Hardware, Vmm
from zeish_kernel.vmm import blocks
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.firecracker import api, fuse_disk, requests, sockets, versions
from zeish_kernel.vmm.firecracker.diff import Diff
from zeish_kernel.vmm.firecracker.disk import Disk
from zeish_kernel.vmm.firecracker.versions import Version
from zeish_kernel.vmm.launch import Launcher

if TYPE_CHECKING:
    from zeish_kernel.store.pages import PageWriter

LINK_PORT = 1024
_API = "api"
_MAX_STATE = 16 << 20


class Firecracker(Driver):
    isolation = "its own Linux kernel, in a Firecracker microVM behind KVM's hardware boundary"

    disk: Disk
    """Once started. A `FuseDisk` where the host can serve one, else a `RawDisk`."""
    _diff: Diff
    _state: int

    def __init__(
        self, vmm: Vmm, hardware: Hardware, folder: Path, disk_layers: list[str], launcher: Launcher
    ) -> None:
        super().__init__(vmm, hardware, folder, disk_layers, launcher)
        self._api = api.Api(folder / _API)
        self._version = Version.parse(vmm.version)
        self._files = contextlib.ExitStack()
        self._in_use = asyncio.Lock()  # a thread may be using those files

    @classmethod
    def mismatch(cls, saved: Vmm, here: Vmm) -> str | None:
        return versions.mismatch(saved, here)

    async def boot(self, command_line: str) -> None:
        await self._start()
        for request in requests.boot(self.hardware, command_line):
            await self._api.request(*request)

    async def load(self, state: bytes) -> None:
        await self._start()
        write_at(self._state, state, 0)
        await self._api.request(*requests.load(self._version, self._state))

    async def _start(self) -> None:
        versions.check(self._version, self.hardware)
        self._diff = Diff(self.folder, self.hardware.memory)
        self._files.callback(self._diff.close)
        self._state = os.memfd_create("zeish-state")
        self._files.callback(os.close, self._state)
        importing = asyncio.get_running_loop().run_in_executor(None, api.preload)
        # The disk comes first: a jail doesn't see what is mounted after it was made.
        await to_the_end(self._start_disk())
        argv = [self.vmm.program, "--api-sock", _API, "--level", "Error"]
        self.process = await self.launcher.launch(argv, fds=[self._diff.fd, self._state], kvm=True)
        if isinstance(self.disk, fuse_disk.FuseDisk) and self.disk.server:
            # A guest that ran on without its disk would lose every write, and say so only on its console.
            self.disk.server.exited.add_done_callback(lambda _: self.process.kill())
        await importing
        if (running := await self._api.version(self.process)) != self._version:
            raise MachineError(
                f"{self.vmm.program} changed from {self._version} to {running}", "restart the kernel"
            )

    async def _start_disk(self) -> None:
        obstacle: ZeishError | None = fuse_disk.lack()
        if not obstacle:
            self.disk = served = fuse_disk.FuseDisk(
                self.folder, self.disk_layers, self.hardware.disk, self.launcher
            )
            try:
                return await served.start()
            except MachineError as error:
                # A container or a security module can forbid the mount though every part is present.
                obstacle = error
                await served.stop()
                served.discard()
        log.info("This machine's disk is a raw copy, because %s", obstacle)
        from zeish_kernel.vmm.firecracker.raw_disk import RawDisk

        self.disk = RawDisk(self.folder, self.disk_layers, self.hardware.disk)
        await self.disk.start()

    async def connect(self) -> socket.socket:
        # Firecracker itself gives up on a guest that doesn't accept, after two seconds.
        async with asyncio.timeout(patience(5)):
            return await sockets.connect_vsock(self.folder / requests.VSOCK, LINK_PORT)

    async def capture(self, memory: PageWriter, disk: Path) -> bytes:
        async with self._in_use:
            return await to_the_end(self._capture(memory, disk))

    async def _capture(self, memory: PageWriter, disk: Path) -> bytes:
        try:
            await self._save()
            await self.disk.capture(disk)
        finally:
            if not self.process.exited.done():
                await self._api.request(*requests.RESUME)
        await self.disk.finish(disk)
        await asyncio.to_thread(self._diff.write_to, memory)
        return os.pread(self._state, min(os.fstat(self._state).st_size, _MAX_STATE), 0)

    async def _save(self) -> None:
        """Pause, and write the devices' state and the dirty pages."""
        seconds = 60 + 10 * self.hardware.memory / versions.GIB
        for attempts_left in (1, 0) if versions.resume_needs_snapshot(self._version) else (0,):
            try:
                await self._api.request(*requests.PAUSE)
                await self._api.request(*requests.create(self._state, self._diff.fd), seconds=seconds)
                return
            except MachineError as error:
                if not attempts_left:
                    raise SnapshotError(f"The snapshot wasn't taken. {error.cause}", error.cure) from error

    def hold_room(self) -> None:
        blocks.hold_room(self.folder / fuse_disk.TOP)  # a raw disk has no such file

    async def settle(self) -> None:
        async with self._in_use:
            await to_the_end(self._settle())

    async def _settle(self) -> None:
        await self.disk.settle()
        await asyncio.to_thread(self._diff.clear)

    async def stop(self) -> None:
        if hasattr(self, "process"):
            await self.process.stop()
        async with self._in_use:
            self._files.close()
            if hasattr(self, "disk"):
                await self.disk.stop()

    @classmethod
    def salvage(cls, folder: Path, disk_layers: list[str], size: int, disk: Path) -> None:
        if (folder / fuse_disk.TOP).exists():
            os.link(folder / fuse_disk.TOP, disk, follow_symlinks=False)
        else:
            from zeish_kernel.vmm.firecracker import raw_disk

            raw_disk.salvage(folder, disk_layers, size, disk)
