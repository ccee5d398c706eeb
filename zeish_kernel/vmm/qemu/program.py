"""This host's QEMU."""

import json
import os
import re
import subprocess

from zeish_kernel.base.home import Home
from zeish_kernel.base.programs import require
from zeish_kernel.errors import HostError
from zeish_kernel.store.records import Vmm

PROGRAM = "qemu-system-x86_64"
OLDEST = (7, 2)


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def find(home: Home, driver: str, cpu: str) -> Vmm:
    """Its version is asked once for each build of the program."""
    program = require(PROGRAM, "QEMU")
    stat = os.stat(program)
    note = home.folder("cache") / f"qemu-{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}.json"
    try:
        version = str(json.loads(note.read_text()))
    except (OSError, ValueError):
        banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
        version = next(iter(re.findall(r"\d+\.\d+\.\d+", banner)), "0.0.0")
        note.write_text(json.dumps(version))
    if numbers(version) < OLDEST:
        raise HostError(f"{program} is QEMU {version}", f"install version {OLDEST[0]}.{OLDEST[1]} or later")
    return Vmm(driver, version, version.rpartition(".")[0], cpu, program)
