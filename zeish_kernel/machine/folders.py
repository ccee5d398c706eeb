"""Each machine's folder: what `zeish ps` reads, and what is swept up after a SIGKILL."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from zeish_kernel.base import drivers
from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import is_held
from zeish_kernel.base.stamps import Stamps
from zeish_kernel.store import memory_files
from zeish_kernel.vmm import driver, registry

RECORD = "machine.json"
WORK = "vm"
"""The VMM's working folder. The record lies outside it, where the VMM can't write."""


@dataclass
class Record:
    label: str
    role: str
    """`kernel`, `clone`, `spare`, `template` or `rescue`."""
    pid: int
    vmm: str
    image: str
    memory: int
    started: float
    origin: str
    """The node that it started from."""
    disk_layers: list[str]
    heir: str = ""
    """The session that may take over the disk, in a folder that a kernel from before 0.1.0 left when it was killed."""
    vmm_pid: int = 0
    manifest: str = ""
    """The one that its disk would be kept under."""
    boot: str = ""
    """The host's boot id. A machine's disk is never fsynced, so a later boot can't trust it."""

    def write(self, folder: Path) -> None:
        (draft := folder / f"{RECORD}.new").write_text(json.dumps(asdict(self)))
        draft.replace(folder / RECORD)

    @classmethod
    def read(cls, folder: Path) -> Record | None:
        try:
            return cls(**json.loads((folder / RECORD).read_text()))
        except (OSError, ValueError, TypeError):
            return None


def parent(home: Home) -> Path:
    return home.folder("machines")


def running(home: Home) -> Iterator[tuple[str, Record]]:
    for folder in sorted(parent(home).iterdir()):
        if (record := Record.read(folder)) and is_held(folder):
            yield folder.name, record


def release(folder: Path) -> None:
    """Let go of what a stopped machine holds outside its folder."""
    memory_files.discard_spill(folder / WORK / driver.MEMORY)
    record, known = Record.read(folder), drivers.declared()
    # Without a record that names one of ours, any driver may have left something.
    for name in [record.vmm] if record and record.vmm in known else known:
        registry.provider(name).release(folder)


def delete(home: Home, folder: Path) -> None:
    """Delete a released folder."""
    Stamps(home).unlink_all(folder / WORK / "shared")
    shutil.rmtree(folder, ignore_errors=True)
