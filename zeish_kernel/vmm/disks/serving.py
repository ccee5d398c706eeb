"""Gives a VMM that reads only raw disks the best kind that works on this host."""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

from zeish_kernel.base.findings import Finding, as_sentence
from zeish_kernel.base.home import Home
from zeish_kernel.errors import HostError, MachineError
from zeish_kernel.vmm.disks import fuse_disk
from zeish_kernel.vmm.disks.fuse_disk import FuseDisk
from zeish_kernel.vmm.launch import Launcher


async def serve(folder: Path, layers: list[str], size: int, launcher: Launcher) -> FuseDisk:
    """A started disk. A HostError says why this host can't serve one, and then nothing is left."""
    if lack := fuse_disk.lack():
        raise lack
    disk = FuseDisk(folder, layers, size, launcher)
    try:
        await disk.start()
    except BaseException as error:
        await disk.stop()
        disk.remove()
        if isinstance(error, MachineError):
            # A container or a security module can forbid the mount though every part is present.
            raise HostError(f"the FUSE mount failed ({error.cause})", fuse_disk.mount_cure(folder)) from error
        raise
    return disk


def salvage(folder: Path, layers: list[str], size: int, target: Path) -> None:
    if (folder / fuse_disk.TOP).exists():
        os.link(folder / fuse_disk.TOP, target, follow_symlinks=False)
    else:
        from zeish_kernel.vmm.disks import raw_disk

        raw_disk.salvage(folder, layers, size, target)


async def check(home: Home) -> Finding:
    """Only a real mount can tell. It is made as deep in the home as a machine's."""
    scratch = Path(tempfile.mkdtemp(dir=home.folder("probe")))
    (scratch / "vm" / "shared").mkdir(parents=True)
    try:
        disk = await serve(scratch / "vm", [], 1 << 20, Launcher(scratch / "vm"))
        await disk.stop()
    except HostError as error:
        return Finding("Disks", False, f"copied for each clone, as {error.cause}", as_sentence(error.cure))
    finally:
        await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
    return Finding("Disks", True, "shared copy-on-write")
