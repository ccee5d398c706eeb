"""A cgroup for each context and each command, so that ending all that one started is exact."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import time

_ROOT = "/sys/fs/cgroup/zeish"
_numbers = itertools.count(1)
_retired: list[str] = []


class Cgroup:
    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def new(cls, kind: str) -> Cgroup:
        os.makedirs(path := f"{_ROOT}/{kind}-{next(_numbers)}")
        return cls(path)

    def _write(self, name: str, value: int) -> None:
        with open(f"{self.path}/{name}", "wb", buffering=0) as file:
            file.write(b"%d" % value)

    def add(self, pid: int) -> None:
        """Move a process in. 0 is the caller."""
        self._write("cgroup.procs", pid)

    def members(self) -> list[int]:
        with open(f"{self.path}/cgroup.procs") as listed:
            return list(map(int, listed))

    def kill(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._write("cgroup.kill", 1)

    def wait_until_empty(self, seconds: float) -> None:
        """A process that is stuck inside Linux may outlast the wait, but runs no more code."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(OSError), open(f"{self.path}/cgroup.events", "rb", buffering=0) as events:
            poller = select.poll()
            poller.register(events, select.POLLPRI)
            while b"populated 1" in os.pread(events.fileno(), 100, 0):
                if not poller.poll(max(0, deadline - time.monotonic()) * 1000):
                    return

    def retire(self) -> None:
        """Remove it once it is empty: now, or when another is retired."""
        _retired.append(self.path)
        for path in _retired[:]:
            with contextlib.suppress(OSError, ValueError):
                os.rmdir(path)
                _retired.remove(path)


everything = Cgroup(_ROOT)
"""Holds the others, and so all of the user's processes."""
