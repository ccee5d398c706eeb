"""The probe's guest: Linux and a counting shell, booted, saved and loaded by the real driver."""

import asyncio
import os
import re
import shutil
from pathlib import Path

from zeish_kernel.base import cpio, kvm
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.images.records import Linux
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.pages import PageWriter
from zeish_kernel.store.records import Hardware, Vmm
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.disks.fuse_disk import release
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.jail import support
from zeish_kernel.vmm.launch import Launcher

_COMMAND_LINE = "console=ttyS0 quiet panic=-1 printk.devkmsg=on cryptomgr.notests no_timer_check"
# It counts only while each CPU reads one disk and writes the other, and Linux has the link and the card.
# It counts through the kernel's log, which polls the serial port. Before Firecracker 1.16 a process that
# was writing to that port at the snapshot waits for ever after the load.
_INIT = """#!/busybox sh
b=/busybox
$b mount -t devtmpfs dev /dev
$b mkdir /sys
$b mount -t sysfs sys /sys
for module in /*.ko; do $b insmod $module; done
works() {{
    for cpu in $($b seq 0 {last_cpu}); do
        $b taskset -c $cpu $b dd if=/dev/vda of=/dev/vdb bs=4096 iflag=direct oflag=direct status=none || return
    done
    $b grep -qx -e 0x0003 -e 0x0013 /sys/bus/virtio/devices/*/device && {card}
}}
while :; do
    works && echo "<0>count $((count += 1))." > /dev/kmsg
    $b usleep 100000
done
"""


def hardware() -> Hardware:
    """A real machine's CPUs and devices, with little memory."""
    return Hardware(192 << 20, kvm.default_vcpus(), 1 << 20, support.find().devices)


async def run(kind: type[Driver], vmm: Vmm, linux: Linux, home: Home, seconds: float) -> None:
    """Raise unless the guest counts, and goes on counting after a load, each within `seconds`."""
    scratch, size = home.folder("probe") / "trial", hardware()

    def machine(name: str) -> Driver:
        folder = scratch / name
        (launcher := Launcher(folder, tap="net" in size.devices)).make_folder()
        (folder / driver.IMAGE).write_bytes(bytes(4096))
        with (folder / driver.MEMORY).open("wb") as zeros:
            zeros.truncate(size.memory)
        return kind(vmm, size, folder, [], launcher)

    _clear(scratch)
    running = machine("source")
    try:
        (running.folder / driver.INITRAMFS).write_bytes(_initramfs(linux, size))
        _share(linux.vmlinux, running.folder / driver.KERNEL)
        await running.boot(_COMMAND_LINE)
        before = await _count(running, "boot", seconds)
        with PageWriter(scratch / "pages") as pages:
            state = await running.capture(pages, scratch / "disk")
            pages.finish()
        await _stop(running)

        running = machine("copy")
        with (
            Chain("memory", [scratch / "pages"]) as chain,
            (running.folder / driver.MEMORY).open("r+b") as flat,
        ):
            chain.write_flat(flat.fileno())
        await running.load(state)
        if await _count(running, "run on from its snapshot", seconds) <= before:
            raise MachineError("a probe guest lost its memory across a snapshot")
    except MachineError as error:
        raise _with_last_words(error, running) from error
    finally:
        await _stop(running)
        _clear(scratch)


def _initramfs(linux: Linux, size: Hardware) -> bytes:
    card = "$b ip link set eth0 up" if "net" in size.devices else "true"
    files = {f"{order:02}.ko": module.read_bytes() for order, module in enumerate(linux.modules)}
    init = _INIT.format(last_cpu=size.vcpus - 1, card=card).encode()
    return cpio.of_programs({**files, "busybox": linux.busybox.read_bytes(), "init": init})


def _share(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


async def _count(machine: Driver, step: str, seconds: float) -> int:
    """The number that the guest has reached, once it has printed one."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not (counts := re.findall(r"count (\d+)\.", machine.process.output)):
        if machine.process.exited.done():
            raise MachineError(f"a probe guest died before it could {step}")
        if loop.time() > deadline:
            raise TimeoutError(f"a probe guest didn't {step} in {seconds:.0f} s")
        await asyncio.sleep(patience(0.02))
    return int(counts[-1])


def _with_last_words(error: MachineError, machine: Driver) -> ZeishError:
    last = " ".join(machine.process.output.split())[-200:] if hasattr(machine, "process") else ""
    return MachineError(f"{error.cause}: {last}" if last not in error.cause else error.cause)


async def _stop(machine: Driver) -> None:
    await machine.stop()
    machine.launcher.close()


def _clear(scratch: Path) -> None:
    release(scratch)
    shutil.rmtree(scratch, ignore_errors=True)
