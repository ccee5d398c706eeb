"""The probe's guest: Linux and a counting shell, booted, saved and loaded by the real driver."""

import asyncio
import os
import re
import shutil
from pathlib import Path

from zeish_kernel.base import cpio
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.errors import MachineError
from zeish_kernel.images.records import Linux
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.pages import PageWriter
from zeish_kernel.store.records import Hardware, Vmm
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.firecracker.driver import Firecracker
from zeish_kernel.vmm.firecracker.fuse_disk import release
from zeish_kernel.vmm.launch import Launcher

HARDWARE = Hardware(memory=192 << 20, vcpus=1, disk=1 << 20, devices=("image", "disk", "link"))

_COMMAND_LINE = "console=ttyS0 quiet panic=-1 printk.devkmsg=on cryptomgr.notests"
# It counts through the kernel's log, which polls the serial port. Before Firecracker 1.16 a process that
# was writing to that port at the snapshot waits for ever after the load.
_INIT = b"""#!/busybox sh
/busybox mount -t devtmpfs dev /dev
while :; do
    echo "<0>count $((count += 1))." > /dev/kmsg
    /busybox usleep 100000
done
"""


async def run(vmm: Vmm, linux: Linux, home: Home, seconds: float) -> None:
    """Raise unless the guest counts, and goes on counting after a load, each within `seconds`."""
    scratch = home.folder("probe") / "trial"
    _clear(scratch)
    try:
        source = _machine(vmm, home, scratch / "source")
        programs = {"busybox": linux.busybox.read_bytes(), "init": _INIT}
        (source.folder / driver.INITRAMFS).write_bytes(cpio.of_programs(programs))
        _share(linux.vmlinux, source.folder / driver.KERNEL)
        try:
            await source.boot(_COMMAND_LINE)
            before = await _count(source, "boot", seconds)
            with PageWriter(scratch / "pages") as pages:
                state = await source.capture(pages, scratch / "disk")
                pages.finish()
        finally:
            await source.stop()

        copy = _machine(vmm, home, scratch / "copy")
        with Chain("memory", [scratch / "pages"]) as chain, (copy.folder / driver.MEMORY).open("wb") as flat:
            flat.truncate(HARDWARE.memory)
            chain.write_flat(flat.fileno())
        try:
            await copy.load(state)
            if await _count(copy, "run on from its snapshot", seconds) <= before:
                raise MachineError("a probe guest lost its memory across a snapshot")
        finally:
            await copy.stop()
    finally:
        _clear(scratch)


def _machine(vmm: Vmm, home: Home, folder: Path) -> Firecracker:
    (folder / driver.IMAGE).parent.mkdir(parents=True)
    (folder / driver.IMAGE).write_bytes(bytes(4096))
    return Firecracker(vmm, HARDWARE, folder, [], Launcher(folder, home=home))


def _share(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


async def _count(machine: Firecracker, step: str, seconds: float) -> int:
    """The number that the guest has reached, once it has printed one."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not (counts := re.findall(r"count (\d+)\.", machine.process.output)):
        if machine.process.exited.done():
            last = " ".join(machine.process.output.split())[-200:]
            raise MachineError(f"a probe guest died before it could {step} ({last})")
        if loop.time() > deadline:
            raise TimeoutError(f"a probe guest didn't {step} in {seconds:.0f} s")
        await asyncio.sleep(patience(0.02))
    return int(counts[-1])


def _clear(scratch: Path) -> None:
    release(scratch)
    shutil.rmtree(scratch, ignore_errors=True)
