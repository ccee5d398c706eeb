"""QEMU's `microvm`, whether its CPU is emulated or KVM's."""

from __future__ import annotations

import asyncio
import json
import os
import socket
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.microvm import MACHINE
from zeish_kernel.errors import MachineError
from zeish_kernel.store.records import Hardware, Vmm
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.disks import blocks
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.launch import Launcher, spare_fd
from zeish_kernel.vmm.pages.watch import PageWatch
from zeish_kernel.vmm.qemu.program import numbers
from zeish_kernel.vmm.qmp import Qmp

if TYPE_CHECKING:
    from zeish_kernel.store.pages import PageWriter

_READ_ONLY_MEMORY = (8, 2)
_STATE = "state"
_TOP = "top.qcow2"
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"


class Microvm(Driver):
    link_resets = False
    takes_overlay = True
    uses_kvm: ClassVar[bool] = False

    def __init__(
        self, vmm: Vmm, hardware: Hardware, folder: Path, disk_layers: list[str], launcher: Launcher
    ) -> None:
        super().__init__(vmm, hardware, folder, disk_layers, launcher)
        self._qmp = Qmp()
        self._blocks = blocks.Blocks(self._qmp, folder, disk_layers, hardware.disk, _TOP)
        self._link, self._guest_link = socket.socketpair()
        self._link.setblocking(False)
        self._pages = PageWatch(self.memory)

    @abstractmethod
    def cpu_options(self) -> list[str]:
        """QEMU's `-accel`, `-cpu` and `-smp`."""

    @abstractmethod
    def linux_options(self) -> str:
        """What the guest's command line needs on such a CPU."""

    @classmethod
    def same_cpu(cls, saved: Vmm, here: Vmm) -> bool:
        return saved.cpu == here.cpu

    @classmethod
    def mismatch(cls, saved: Vmm, here: Vmm) -> str | None:
        if numbers(saved.format) > numbers(here.format):
            return f"it was saved by QEMU {saved.version}, and this host has the older {here.version}"
        if not cls.same_cpu(saved, here):
            return f"it was saved on the CPU {saved.cpu}, and this host's is {here.cpu}"
        return None

    async def boot(self, command_line: str) -> None:
        line = f"{command_line} zeish.link=serial reboot=t pci=off {self.linux_options()}"
        await self._start("-kernel", driver.KERNEL, "-initrd", driver.INITRAMFS, "-append", line, "-S")
        await self._qmp.execute("cont")

    async def load(self, state: bytes) -> None:
        await self._start("-incoming", "defer", "-S")
        await self.memory.apply_overlay()
        execute = self._qmp.execute
        await execute("migrate-set-capabilities", {"capabilities": [{"capability": "events", "state": True}]})
        # QEMU polls this descriptor, so a file won't do.
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            await execute("getfd", {"fdname": "state"}, fd=theirs.fileno())
            theirs.close()
            await execute("migrate-incoming", {"uri": "fd:state"})
            async with asyncio.timeout(patience(60)):
                await asyncio.get_running_loop().sock_sendall(ours, state)
                ours.shutdown(socket.SHUT_WR)
                while (status := (await self._qmp.event("MIGRATION"))["status"]) != "completed":
                    if status == "failed":
                        raise MachineError("QEMU couldn't load the saved devices.")
        await execute("cont")

    async def _start(self, *extra: str) -> None:
        hardware = self.hardware
        machine = f"{MACHINE},memory-backend=ram,suppress-vmdesc=on"
        fds = [self._qmp.far_end.fileno(), self._guest_link.fileno()]
        memory, console, on_stdin = driver.MEMORY, [("-serial", "stdio")], False
        if numbers(self.vmm.version) >= _READ_ONLY_MEMORY:
            memory += ",readonly=on,rom=off"
        elif self.launcher.jailed:
            memory, on_stdin = "shared/stdin", True
            console = [
                ("-add-fd", f"fd={spare_fd(fds)},set=1"),
                ("-chardev", "file,id=console,path=/dev/fdset/1,append=on"),
                ("-serial", "chardev:console"),
            ]
        # If the host merged equal pages, a guest could time its writes to learn what another holds.
        ram = f"memory-backend-file,id=ram,size={hardware.memory},mem-path={memory},share=off,merge=off"
        options: list[Sequence[str]] = [
            ("-machine", machine),
            self.cpu_options(),
            ("-m", f"{hardware.memory >> 20}M"),
            ("-object", ram),
            ("-global", "migration.send-configuration=off"),
            ("-global", "virtio-mmio.force-legacy=false"),
            ("-sandbox", _SANDBOX),
            ("-display", "none"),
            *console,
            ("-chardev", self._qmp.chardev),
            ("-mon", "qmp,mode=control"),
            (
                "-blockdev",
                json.dumps({**blocks.file_node(driver.IMAGE), "node-name": "image", "read-only": True}),
            ),
            ("-device", "virtio-blk-device,drive=image"),
            *(("-blockdev", node) for node in self._blocks.create()),
            ("-device", f"virtio-blk-device,drive={blocks.NODE},werror=report"),
            ("-chardev", f"socket,id=link,fd={self._guest_link.fileno()}"),
            ("-device", "virtio-serial-device,max_ports=2"),
            ("-device", "virtserialport,chardev=link,nr=1"),
        ]
        if "net" in hardware.devices:
            # With no offloads, the saved card also loads on a hub that leads nowhere.
            tap = f"tap,id=net,ifname={driver.TAP},script=no,downscript=no,vnet_hdr=off"
            options += [
                ("-netdev", tap if self.launcher.tap else "hubport,id=net,hubid=0"),
                ("-device", f"virtio-net-device,netdev=net,mac={driver.GUEST_MAC}"),
            ]
        argv = [self.vmm.program, "-nodefaults", "-no-user-config", "-no-reboot"]
        argv += [word for option in options for word in option]
        self.process = await self.launcher.launch(
            [*argv, *extra], fds=fds, kvm=self.uses_kvm, memory_on_stdin=on_stdin
        )
        self._guest_link.close()
        await self._qmp.greet()
        await self._blocks.track()
        await self._pages.attach(self.process.pid)

    async def connect(self) -> socket.socket:
        return self._link.dup()

    def hold_room(self) -> None:
        blocks.hold_room(self.folder / _TOP)

    def prepare_capture(self) -> None:
        self._pages.preload()

    async def capture(self, memory: PageWriter, disk: Path) -> bytes:
        self._pages.prepare()
        await self._qmp.execute("stop")
        try:
            await self._qmp.execute("xen-save-devices-state", {"filename": _STATE, "live": False})
            state = driver.read_state(self.folder / _STATE)
            outcomes = await asyncio.gather(
                self._pages.capture(memory),
                self._blocks.capture(disk),
                return_exceptions=True,
            )
            for outcome in outcomes:
                if outcome:
                    raise outcome
            return state
        finally:
            if not self.process.exited.done():
                await self._qmp.execute("cont")

    async def settle(self) -> None:
        self._pages.settle()
        await self._blocks.settle()

    async def stop(self) -> None:
        if hasattr(self, "process"):
            await self.process.stop()
        self._pages.close()
        self._qmp.close()
        self._link.close()
        self._guest_link.close()

    @classmethod
    def salvage(cls, folder: Path, disk_layers: list[str], size: int, disk: Path) -> None:
        os.link(folder / _TOP, disk, follow_symlinks=False)
