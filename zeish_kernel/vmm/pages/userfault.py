"""Gets a userfaultfd for another process's memory, with which Linux records the pages that it writes.

Such a descriptor is tied to the process that made it, and no VMM makes one that would serve. So the host
traces it for a millisecond, before any guest has run in it, and has it make one and close it again.
"""

from __future__ import annotations

import fcntl
import os
import struct
from typing import BinaryIO

from zeish_kernel.base.tasks import log
from zeish_kernel.vmm.pages.tracee import CLOSE, USERFAULTFD, Tracee, checked, libc, on_a_thread

_PIDFD_GETFD = 438
_USER_MODE_ONLY = 1  # needs no privilege, and Linux's own writes to the memory are recorded all the same
_UFFDIO_API, _API = 0xC018AA3F, 0xAA
_WP_UNPOPULATED, _WP_ASYNC = 1 << 13, 1 << 15


def _take(pid: int) -> BinaryIO:
    with Tracee.held(pid, trusted=True) as tracee:
        theirs = tracee.call(USERFAULTFD, os.O_CLOEXEC | _USER_MODE_ONLY)
        try:
            ours = os.fdopen(checked(libc.syscall(_PIDFD_GETFD, tracee.pidfd, theirs, 0)), "rb", buffering=0)
        finally:
            tracee.call(CLOSE, theirs)
    try:
        fcntl.ioctl(ours, _UFFDIO_API, struct.pack("3Q", _API, _WP_ASYNC | _WP_UNPOPULATED, 0))
    except OSError:
        ours.close()
        raise
    return ours


async def take(pid: int) -> BinaryIO | None:
    """The descriptor, or None where Linux is older than 6.7 or the host forbids it. The process runs on."""
    try:
        return await on_a_thread(lambda: _take(pid))
    except OSError as error:
        log.info("Linux won't record the VMM's writes (%s), so snapshots will compare pages.", error)
        return None
