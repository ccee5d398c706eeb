"""Takes back from a VMM the memory that its guest has freed.

Free page reporting can't: Firecracker before 1.14 lacks it, and QEMU punches the hole in the memory file, which is
shared. So the host stops the VMM for a moment, and has it drop its private copies of those pages.
"""

from __future__ import annotations

import mmap
import os
import signal
import time
from pathlib import Path

import numpy as np

from zeish_kernel.base.deadlines import patience
from zeish_kernel.store.pages import PAGE
from zeish_kernel.vmm.pages.free_pages import BLOCK, FreePages, ranges_of
from zeish_kernel.vmm.pages.mapping import Mapping, Mask
from zeish_kernel.vmm.pages.tracee import MADVISE, Tracee

_WORTHWHILE = 32 << 20
_PAUSE_SECONDS = 0.2
"""The largest ranges go first, and those that miss this wait for the next look."""


class Release:
    def __init__(self, mapping: Mapping, free: FreePages) -> None:
        self._mapping = mapping
        self._free = free
        self._last: Mask | None = None
        self._due: Mask | None = None

    def is_due(self) -> bool:
        """Only what was free at the last look too counts, or a loop would fault the same memory in again and again."""
        private = self._mapping.private(swapped=False)
        free = self._free.among(self._free.blocks_with(private))
        self._due, self._last = free & (False if self._last is None else self._last), free
        return bool(np.count_nonzero(self._due[private // BLOCK]) * PAGE >= _WORTHWHILE)

    def run(self) -> None:
        """After `is_due`, under `on_a_thread`."""
        assert self._due is not None
        pid = self._mapping.pid
        pidfd = os.pidfd_open(pid)
        try:
            signal.pidfd_send_signal(pidfd, signal.SIGSTOP)
            _wait_until_stopped(pid)
            with Tracee.held(pid) as tracee:
                deadline = time.monotonic() + patience(_PAUSE_SECONDS)
                for start, end in sorted(
                    ranges_of(self._free.among(self._due)), key=lambda at: at[0] - at[1]
                ):
                    self._free.note_dropped(start, end)
                    for span in self._mapping.within(start, end):
                        tracee.call(MADVISE, span.address, span.size, mmap.MADV_DONTNEED)
                    if time.monotonic() > deadline:
                        break
        finally:
            try:
                signal.pidfd_send_signal(pidfd, signal.SIGCONT)
            finally:
                os.close(pidfd)


def _wait_until_stopped(pid: int) -> None:
    deadline = time.monotonic() + patience(5)
    while True:
        try:
            states = [
                stat.read_bytes().rpartition(b") ")[2][:1]
                for stat in Path(f"/proc/{pid}/task").glob("*/stat")
            ]
        except (FileNotFoundError, ProcessLookupError):  # a thread has just ended
            states = []
        if set(states) == {b"T"}:
            return
        if time.monotonic() > deadline or not os.path.exists(f"/proc/{pid}"):
            raise TimeoutError("it didn't stop")
        time.sleep(0.001)
