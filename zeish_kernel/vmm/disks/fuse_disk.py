"""A copy-on-write disk on any filesystem: qemu-storage-daemon serves the qcow2 chain over FUSE."""

import asyncio
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.programs import require
from zeish_kernel.errors import HostError, MachineError
from zeish_kernel.vmm.disks import blocks
from zeish_kernel.vmm.disks.disk import FILE, Disk
from zeish_kernel.vmm.launch import Launcher, Process
from zeish_kernel.vmm.qmp import Qmp

DEVICE = "/dev/fuse"
SERVER = "qemu-storage-daemon"
# The server runs outside the jail and obeys this file's header, so it lies where the VMM can't write.
TOP = "shared/served/top.qcow2"
_APPARMOR_PROFILE = "/etc/apparmor.d/fusermount3"


def lack() -> HostError | None:
    """What plainly keeps this host from serving disks."""
    if not os.access(DEVICE, os.R_OK | os.W_OK):
        return HostError(
            f"this user can't open {DEVICE}", "load the `fuse` module, or pass the device into the container"
        )
    for program, package in ((SERVER, "QEMU's tools"), ("fusermount3", "fuse3")):
        if not shutil.which(program):
            return HostError(f"there is no {program}", f"install {package}")
    return None


def mount_cure(folder: Path) -> str:
    """For a mount that was refused in a machine's working folder."""
    if not os.path.exists(_APPARMOR_PROFILE):
        return "allow FUSE mounts here: a container needs /dev/fuse and the SYS_ADMIN capability"
    # Ubuntu's profile, from 25.04, allows mounts only on folders.
    files = f"{os.path.realpath(folder.parents[2])}/**/{FILE}"
    rules = f'mount fstype=fuse options=(rw,nosuid,nodev) -> "{files}", umount "{files}",'
    local = _APPARMOR_PROFILE.replace("/fusermount3", "/local/fusermount3")
    return (
        f"tell AppArmor to allow it, with `echo {shlex.quote(rules)} | sudo tee -a {local}` "
        f"and `sudo apparmor_parser -r {_APPARMOR_PROFILE}`"
    )


class FuseDisk(Disk):
    def __init__(self, folder: Path, layers: list[str], size: int, launcher: Launcher) -> None:
        super().__init__(folder, layers, size)
        self._launcher = launcher
        self._qmp = Qmp()
        self._blocks = blocks.Blocks(self._qmp, folder, layers, size, TOP)
        self.server: Process | None = None

    async def start(self) -> None:
        (self.folder / TOP).parent.mkdir(mode=0o700)
        (self.folder / FILE).touch(0o600, exist_ok=False)
        argv = [require(SERVER, "QEMU's tools"), "--chardev", self._qmp.chardev, "--monitor", "chardev=qmp"]
        argv += [word for node in self._blocks.create() for word in ("--blockdev", node)]
        self.server = await self._launcher.launch(argv, fds=[self._qmp.far_end.fileno()], helper=True)
        export = {"type": "fuse", "id": "export", "node-name": blocks.NODE, "mountpoint": FILE}
        try:
            await self._qmp.greet()
            await self._blocks.track()
            await self._qmp.execute("block-export-add", {**export, "writable": True, "allow-other": "off"})
        except MachineError as error:
            await self.server.stop()
            said = self.server.output.strip()[-300:]
            raise MachineError(f"{error.cause} ({said})" if said else error.cause, error.cure) from error

    async def capture(self, target: Path) -> None:
        await self._blocks.capture(target)

    async def settle(self) -> None:
        await self._blocks.settle()

    async def stop(self) -> None:
        self._qmp.close()
        if self.server:
            await self.server.stop()
            await asyncio.to_thread(release, self.folder)

    def remove(self) -> None:
        """Remove the files of a disk that never ran."""
        (self.folder / FILE).unlink(missing_ok=True)
        (self.folder / TOP).unlink(missing_ok=True)


def release(folder: Path) -> None:
    """Unmount the disk that a dead machine left in `folder`. Until then the folder can't be deleted."""
    for mount in _mounts(folder):
        unmount = [require("fusermount3", "fuse3"), "-u", "-z", "--", mount]
        try:
            said = subprocess.run(
                unmount, capture_output=True, text=True, timeout=patience(30)
            ).stderr.strip()
        except subprocess.TimeoutExpired:
            said = "fusermount3 hung"
        # Another process's sweep may have got there first.
        if mount in _mounts(folder):
            raise HostError(f"Can't unmount a dead machine's disk ({said})", f"run `sudo umount -l {mount}`")


def _mounts(folder: Path) -> list[str]:
    return fuse_mounts(Path("/proc/self/mountinfo").read_bytes(), os.path.realpath(folder))


def fuse_mounts(mountinfo: bytes, folder: str) -> list[str]:
    """The FUSE mounts inside `folder`. They are read from the table, because a dead one can't be examined."""
    found = []
    for line in mountinfo.splitlines():
        fields = line.split(b" ")
        point = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4]))
        if fields[fields.index(b"-", 6) + 1].startswith(b"fuse") and point.startswith(f"{folder}/"):
            found.append(point)
    return found
