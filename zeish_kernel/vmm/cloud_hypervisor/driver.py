"""One Cloud Hypervisor process."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING

from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import SnapshotError
from zeish_kernel.store.records import Hardware, Vmm
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.cloud_hypervisor import config, snapshot_files
from zeish_kernel.vmm.kvm import api
from zeish_kernel.vmm.kvm.api_driver import ApiDriver
from zeish_kernel.vmm.launch import Launcher
from zeish_kernel.vmm.pages.watch import PageWatch

if TYPE_CHECKING:
    from zeish_kernel.store.pages import PageWriter


class CloudHypervisor(ApiDriver):
    isolation = "its own Linux kernel, in a Cloud Hypervisor VM behind KVM's hardware boundary"

    def __init__(
        self, vmm: Vmm, hardware: Hardware, folder: Path, disk_layers: list[str], launcher: Launcher
    ) -> None:
        super().__init__(vmm, hardware, folder, disk_layers, launcher)
        self._pages = PageWatch(self.memory)

    @classmethod
    def mismatch(cls, saved: Vmm, here: Vmm) -> str | None:
        if saved.cpu != here.cpu:
            return f"it was saved on the CPU {saved.cpu} and this host has {here.cpu}"
        # Its makers promise nothing of snapshots from one release to the next.
        if saved.format != here.format:
            return f"it was saved by Cloud Hypervisor {saved.version} and this host runs {here.version}"
        return None

    async def boot(self, command_line: str) -> None:
        await self._start()
        await self._put("create", config.for_boot(self.hardware, command_line))
        await self._put("boot")
        # It answers a panic or a reboot with a new boot. Without a Linux to boot, it ends as other VMMs do.
        (self.folder / driver.KERNEL).unlink()

    async def load(self, state: bytes) -> None:
        snapshot_files.write(self.folder, config.for_load(self.hardware), state)
        await self._start()
        await self._put("restore", {"source_url": snapshot_files.URL, "resume": True})

    async def _start(self) -> None:
        # It would bring the tap up itself, which takes a capability.
        await self.launch([self.vmm.program, "--api-socket", f"path={api.SOCKET}"], tap_up=True)
        await self.api.wait(self.process, "/api/v1/vmm.ping")
        await self._pages.attach(self.process.pid)

    async def _put(self, action: str, body: dict[str, object] | None = None) -> None:
        await self.api.request("PUT", f"/api/v1/vm.{action}", body)

    def prepare_capture(self) -> None:
        self._pages.preload()

    async def save(self, memory: PageWriter, disk: Path) -> bytes:
        self._pages.prepare()
        snapshot_files.clear(self.folder)
        await self._pause()
        try:
            await self._write_state()
            await self._pages.capture(memory)
            await self.disk.capture(disk)
        finally:
            if not self.process.exited.done():
                await self._put("resume")
        await self.disk.finish(disk)
        return snapshot_files.read_state(self.folder)

    async def _pause(self) -> None:
        """It gives up on a vCPU that takes over a second, as one may in a page fault on the host.

        That vCPU stops all the same, in a machine that can't be resumed until a pause has succeeded.
        """
        deadline = time.monotonic() + patience(60)
        while True:
            try:
                return await self._put("pause")
            except api.Refused as error:
                if "signalling vCPUs" not in error.fault or time.monotonic() > deadline:
                    raise

    async def _write_state(self) -> None:
        try:
            await self._put("snapshot", {"destination_url": snapshot_files.URL})
        except api.Refused as error:
            if snapshot_files.MEMORY_REFUSED not in error.fault:
                raise SnapshotError(f"The snapshot wasn't taken. {error.cause}") from error

    async def settle_memory(self) -> None:
        self._pages.settle()

    def close_files(self) -> None:
        self._pages.close()
