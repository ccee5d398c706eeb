"""Calls the OOM killer when the machine is stuck for want of memory, where Linux itself would not.

A full machine drops its programs' code, and reads it from the image again. squashfs asks for the memory to do
that in a way that may not start the killer, and so retries for ever.
"""

from __future__ import annotations

import os
import select
import signal
import time

from zeish_guest import linux

_MCL_CURRENT = 1
_STALLED = 0.8 / (os.cpu_count() or 1)
"""The share of time spent waiting for memory. Linux averages it over the busy CPUs, of which one may be stuck."""
_SPENT_KIB = 32 << 10
_FEW_PAGES = 256
_SECONDS = 5


class _Guard:
    """All that it needs is opened beforehand, since opening takes memory."""

    def __init__(self) -> None:
        self._meminfo = os.open("/proc/meminfo", os.O_RDONLY)
        self._vmstat = os.open("/proc/vmstat", os.O_RDONLY)
        self._sysrq = os.open("/proc/sysrq-trigger", os.O_WRONLY)
        self._pressure = os.open("/proc/pressure/memory", os.O_RDWR)
        # Only so much stall within a second wakes the guard, so it costs a healthy machine nothing.
        os.write(self._pressure, b"some %d 1000000\0" % (_STALLED * 1e6))
        self._alarm = select.poll()
        self._alarm.register(self._pressure, select.POLLPRI)

    def run(self) -> None:
        while self._alarm.poll():
            if all(self._stuck_for_a_second() for _ in range(_SECONDS)):
                os.write(self._sysrq, b"f")

    def _stuck_for_a_second(self) -> bool:
        """A machine that still gets pages back from its file cache is only slow, however full it is."""
        before = self._totals()
        time.sleep(1)
        seconds, stalled, reclaimed = (now - then for now, then in zip(self._totals(), before, strict=True))
        is_spent = _number(self._meminfo, b"MemAvailable:") < _SPENT_KIB
        return is_spent and stalled >= _STALLED * seconds and reclaimed < _FEW_PAGES

    def _totals(self) -> tuple[float, float, int]:
        stalled = _number(self._pressure, b"total=") / 1e6
        return time.monotonic(), stalled, _number(self._vmstat, b"pgsteal_file")


def _number(fd: int, label: bytes) -> int:
    return int(os.pread(fd, 8192, 0).partition(label)[2].split()[0])


def main() -> None:
    """This process's code is locked into memory, or the guard would be stuck as well."""
    linux.set_name("memory-guard")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    guard = _Guard()
    linux.call("mlockall", _MCL_CURRENT)
    guard.run()
