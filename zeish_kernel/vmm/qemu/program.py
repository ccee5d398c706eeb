"""This host's QEMU."""

import os
import re
import subprocess
from functools import cache

from zeish_kernel.base.programs import require
from zeish_kernel.errors import HostError
from zeish_kernel.store.records import Vmm

PROGRAM = "qemu-system-x86_64"
OLDEST = (7, 2)


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


@cache
def _version(program: str, *build: int) -> str:
    """It is asked once for each `build`."""
    banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    return next(iter(re.findall(r"\d+\.\d+\.\d+", banner)), "0.0.0")


def find(driver: str, cpu: str) -> Vmm:
    program = require(PROGRAM, "QEMU")
    stat = os.stat(program)
    version = _version(program, stat.st_ino, stat.st_size, stat.st_mtime_ns)
    if numbers(version) < OLDEST:
        raise HostError(f"{program} is QEMU {version}", f"install version {OLDEST[0]}.{OLDEST[1]} or later")
    return Vmm(driver, version, version.rpartition(".")[0], cpu, program)
