"""One Firecracker process."""

from __future__ import annotations

import asyncio
import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from zeish_kernel.errors import MachineError, SnapshotError
from zeish_kernel.store.layer import write_at
from zeish_kernel.store.records import Hardware, Vmm
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.firecracker import requests, versions
from zeish_kernel.vmm.firecracker.diff import Diff, File
from zeish_kernel.vmm.firecracker.versions import Version
from zeish_kernel.vmm.kvm import api
from zeish_kernel.vmm.kvm.api_driver import ApiDriver
from zeish_kernel.vmm.launch import Launcher

if TYPE_CHECKING:
    from zeish_kernel.store.pages import PageWriter


class Firecracker(ApiDriver):
    isolation = "its own Linux kernel, in a Firecracker microVM behind KVM's hardware boundary"

    takes_overlay = True

    _diff: Diff
    _state: File

    def __init__(
        self, vmm: Vmm, hardware: Hardware, folder: Path, disk_layers: list[str], launcher: Launcher
    ) -> None:
        super().__init__(vmm, hardware, folder, disk_layers, launcher)
        self._version = Version.parse(vmm.version)
        self._files = contextlib.ExitStack()

    @classmethod
    def mismatch(cls, saved: Vmm, here: Vmm) -> str | None:
        return versions.mismatch(saved, here)

    async def boot(self, command_line: str) -> None:
        await self._start()
        for request in requests.boot(self.hardware, command_line):
            await self.api.request(*request)

    async def load(self, state: bytes) -> None:
        await self._start()
        write_at(self._state.fd, state, 0)
        async with self.memory.overlay_when_mapped():  # its devices read their queues as they are loaded
            await self.api.request(*requests.load(self._version, self._state.name))

    async def _start(self) -> None:
        versions.check(self._version, self.hardware)
        # It opens what it inherits by way of /proc. Without one, its files are in its folder.
        inherit = self.launcher.has_proc
        self._diff = Diff(self.folder, self.hardware.memory, inherit=inherit)
        self._files.callback(self._diff.close)
        self._state = (
            File.inherited(os.memfd_create("zeish-state"))
            if inherit
            else File.in_folder(self.folder, "state")
        )
        self._files.callback(os.close, self._state.fd)
        argv = [self.vmm.program, "--api-sock", api.SOCKET, "--level", "Error"]
        await self.launch(argv, fds=[*self._diff.fds, self._state.fd], proc=inherit)
        answer = await self.api.wait(self.process, "/version")
        if (running := Version.parse(str(answer.get("firecracker_version")))) != self._version:
            raise MachineError(
                f"{self.vmm.program} changed from {self._version} to {running}", "restart the kernel"
            )

    async def save(self, memory: PageWriter, disk: Path) -> bytes:
        await asyncio.to_thread(self._diff.place, self.memory.most_dirty())
        try:
            await self._write_diff()
            if free := self.memory.free:
                await asyncio.to_thread(self._diff.leave_out, free, memory)
            await self.disk.capture(disk)
        finally:
            if not self.process.exited.done():
                await self.api.request(*requests.RESUME)
        await self.disk.finish(disk)
        await asyncio.to_thread(self._diff.write_to, memory)
        return os.pread(self._state.fd, min(os.fstat(self._state.fd).st_size, driver.MAX_STATE), 0)

    async def _write_diff(self) -> None:
        """Pause, and write the devices' state and the dirty pages."""
        seconds = 60 + 10 * self.hardware.memory / versions.GIB
        for attempts_left in (1, 0) if versions.resume_needs_snapshot(self._version) else (0,):
            try:
                await self.api.request(*requests.PAUSE)
                await self.api.request(
                    *requests.create(self._state.name, self._diff.file.name), seconds=seconds
                )
                return
            except MachineError as error:
                if not attempts_left:
                    raise SnapshotError(f"The snapshot wasn't taken. {error.cause}", error.cure) from error

    async def settle_memory(self) -> None:
        await asyncio.to_thread(self._diff.clear)
        if self.memory.free:
            self.memory.free.settle()

    def close_files(self) -> None:
        self._files.close()
