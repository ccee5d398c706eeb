"""The QEMU driver: a `microvm` under software emulation, for hosts without working KVM."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import os
import re
import socket
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.base.programs import require
from zeish_kernel.errors import HostError, MachineError
from zeish_kernel.store.records import Hardware, Vmm
from zeish_kernel.vmm import blocks, driver
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.launch import Launcher, spare_fd
from zeish_kernel.vmm.qemu import userfault
from zeish_kernel.vmm.qmp import Qmp

if TYPE_CHECKING:
    from zeish_kernel.store.pages import PageWriter
    from zeish_kernel.vmm.qemu.private_pages import PrivatePages
    from zeish_kernel.vmm.qemu.written_pages import WrittenPages

OLDEST = (7, 2)
_SOUND_CMPXCHG16B = (8, 0)
_READ_ONLY_MEMORY = (8, 2)
# x86-64-v2, which NumPy needs. Newer models advertise fast `rep movsb`, which emulation runs bytewise.
_CPU = "Westmere-v1,+rdrand,+rdtscp"
_STATE = "state"
_TOP = "top.qcow2"
_MAX_STATE = 16 << 20
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"


def _tsc_khz() -> int:
    """The rate of the host's time-stamp counter, which an emulated guest reads directly."""
    with open("/proc/cpuinfo") as cpuinfo:
        for line in cpuinfo:
            if line.startswith("bogomips"):
                return round(float(line.partition(":")[2]) * 500)
    raise HostError(
        "/proc/cpuinfo doesn't give this CPU's clock rate, which emulation needs", "use Firecracker"
    )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def find(home: Home) -> Vmm:
    """This host's QEMU. Its version is asked once for each build of the program."""
    program = require("qemu-system-x86_64", "QEMU")
    stat = os.stat(program)
    note = home.folder("cache") / f"qemu-{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}.json"
    try:
        version = str(json.loads(note.read_text()))
    except (OSError, ValueError):
        banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
        version = next(iter(re.findall(r"\d+\.\d+\.\d+", banner)), "0.0.0")
        note.write_text(json.dumps(version))
    if _numbers(version) < OLDEST:
        raise HostError(f"{program} is QEMU {version}", f"install version {OLDEST[0]}.{OLDEST[1]} or later")
    return Vmm("qemu", version, version.rpartition(".")[0], f"{_CPU} at {_tsc_khz() // 1000} MHz", program)


class Qemu(Driver):
    isolation = "its own Linux kernel, under emulation, which QEMU does not treat as a security boundary"
    link_resets = False

    def __init__(
        self, vmm: Vmm, hardware: Hardware, folder: Path, disk_layers: list[str], launcher: Launcher
    ) -> None:
        super().__init__(vmm, hardware, folder, disk_layers, launcher)
        self._qmp = Qmp()
        self._blocks = blocks.Blocks(self._qmp, folder, disk_layers, hardware.disk, _TOP)
        self._link, self._guest_link = socket.socketpair()
        self._link.setblocking(False)
        self._userfault: BinaryIO | None = None
        self._pages: WrittenPages | PrivatePages | None = None

    @classmethod
    def mismatch(cls, saved: Vmm, here: Vmm) -> str | None:
        if _numbers(saved.format) > _numbers(here.format):
            return f"it was saved by QEMU {saved.version}, and this host has the older {here.version}"
        (model, _, rate), (our_model, _, our_rate) = saved.cpu.partition(" at "), here.cpu.partition(" at ")
        # The guest keeps time by the counter's rate at its boot.
        if model != our_model or abs(sum(_numbers(rate)) / sum(_numbers(our_rate)) - 1) > 0.01:
            return f"it was saved on the CPU {saved.cpu}, and this host's is {here.cpu}"
        return None

    async def boot(self, command_line: str) -> None:
        # Left to calibrate its counter under emulation, a guest hangs in one boot of three.
        line = f"{command_line} zeish.link=serial reboot=t tsc_early_khz={_tsc_khz()} tsc=reliable"
        if _numbers(self.vmm.version) < _SOUND_CMPXCHG16B:
            # Between two interrupts, that instruction can leave a register's bits in the flags. Linux runs it at
            # each allocation, and panics. Programs still have it: NumPy won't load without.
            line += " clearcpuid=cx16"
        await self._start("-kernel", driver.KERNEL, "-initrd", driver.INITRAMFS, "-append", line, "-S")
        await self._qmp.execute("cont")

    async def load(self, state: bytes) -> None:
        await self._start("-incoming", "defer", "-S")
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
        machine = "microvm,pit=on,rtc=on,memory-backend=ram,suppress-vmdesc=on"
        fds = [self._qmp.far_end.fileno(), self._guest_link.fileno()]
        memory, console, on_stdin = driver.MEMORY, [("-serial", "stdio")], False
        if _numbers(self.vmm.version) >= _READ_ONLY_MEMORY:
            memory += ",readonly=on,rom=off"
        elif self.launcher.jailed:
            memory, on_stdin = "shared/stdin", True
            console = [
                ("-add-fd", f"fd={spare_fd(fds)},set=1"),
                ("-chardev", "file,id=console,path=/dev/fdset/1,append=on"),
                ("-serial", "chardev:console"),
            ]
        ram = f"memory-backend-file,id=ram,size={hardware.memory},mem-path={memory},share=off"
        # With a thread for each CPU, one can go on running code that another has patched. Linux patches its own
        # code by way of a breakpoint, and panics at a stale one: "Fatal exception in interrupt".
        threads = ",thread=single" * (hardware.vcpus > 1)
        options = [
            ("-machine", machine),
            ("-accel", f"tcg,tb-size=256{threads}"),
            ("-cpu", _CPU),
            ("-smp", str(hardware.vcpus)),
            ("-m", f"{hardware.memory >> 20}M"),
            ("-object", ram),
            ("-global", "migration.send-configuration=off"),
            ("-global", "virtio-mmio.force-legacy=false"),
            ("-sandbox", _SANDBOX),
            ("-display", "none"),
            *console,
            ("-chardev", self._qmp.chardev),
            ("-mon", "qmp,mode=control"),
            ("-blockdev", f"file,node-name=image,filename={driver.IMAGE},read-only=on,locking=off"),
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
        self.process = await self.launcher.launch([*argv, *extra], fds=fds, memory_on_stdin=on_stdin)
        self._guest_link.close()
        await self._qmp.greet()
        await self._blocks.track()
        self._userfault = await userfault.take(self.process.pid)

    async def connect(self) -> socket.socket:
        return self._link.dup()

    def _watch_memory(self) -> WrittenPages | PrivatePages:
        from zeish_kernel.vmm.qemu.written_pages import WrittenPages

        mapping = self.process.pid, self.folder / driver.MEMORY, self.hardware.memory
        if self._userfault:
            with contextlib.suppress(OSError):
                return WrittenPages(*mapping, self._userfault)
        from zeish_kernel.vmm.qemu.private_pages import PrivatePages

        return PrivatePages(*mapping)

    def hold_room(self) -> None:
        blocks.hold_room(self.folder / _TOP)

    def prepare_capture(self) -> None:
        importlib.import_module(f"{__package__}.written_pages")

    async def capture(self, memory: PageWriter, disk: Path) -> bytes:
        self._pages = self._pages or self._watch_memory()
        await self._qmp.execute("stop")
        try:
            await self._qmp.execute("xen-save-devices-state", {"filename": _STATE, "live": False})
            with open(os.open(self.folder / _STATE, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                state = file.read(_MAX_STATE)
            outcomes = await asyncio.gather(
                asyncio.to_thread(self._pages.capture, memory),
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
        assert self._pages
        self._pages.settle()
        await self._blocks.settle()

    async def stop(self) -> None:
        if hasattr(self, "process"):
            await self.process.stop()
        if self._userfault:
            self._userfault.close()
        self._qmp.close()
        self._link.close()
        self._guest_link.close()

    @classmethod
    def salvage(cls, folder: Path, disk_layers: list[str], size: int, disk: Path) -> None:
        os.link(folder / _TOP, disk, follow_symlinks=False)
