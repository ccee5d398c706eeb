"""Gets a userfaultfd for another process's memory, with which Linux records the pages that it writes.

Such a descriptor is tied to the process that made it, and no VMM makes one that would serve. So the host
traces it for a millisecond, before any guest has run in it, and has it make one and close it again.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import fcntl
import os
import select
import signal
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import BinaryIO

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import log

_CLOSE, _USERFAULTFD, _PIDFD_GETFD = 3, 323, 438
_USER_MODE_ONLY = 1  # needs no privilege, and Linux's own writes to the memory are recorded all the same
_UFFDIO_API, _API = 0xC018AA3F, 0xAA
_WP_UNPOPULATED, _WP_ASYNC = 1 << 13, 1 << 15

_GETREGS, _SETREGS, _DETACH, _SYSCALL = 12, 13, 17, 24
_GETSIGINFO, _SEIZE, _INTERRUPT = 0x4202, 0x4206, 0x4207
_TRACESYSGOOD, _TRACESECCOMP = 1, 0x80
_AT_A_CALL = signal.SIGTRAP | 0x80
_Registers = ctypes.c_int64 * 27
_RAX, _RDI, _ORIG_RAX, _RIP = 10, 14, 15, 16
_CALL_LENGTH = 2

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class _Tracee:
    """A process's main thread, which makes calls for us ahead of its own next one."""

    def __init__(self, pid: int, pidfd: int) -> None:
        self._pid = pid
        self._ended = select.poll()
        self._ended.register(pidfd, select.POLLIN)
        self._deadline = time.monotonic() + patience(30)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._ask(_SEIZE, _TRACESYSGOOD | _TRACESECCOMP)
        self._ask(_INTERRUPT)
        self._pending = self._wait()[0]
        try:
            yield
        finally:
            self._ask(_DETACH, self._pending)

    def call(self, number: int, argument: int) -> int:
        own = _Registers()
        self._run_to_call()
        self._ask(_GETREGS, ctypes.addressof(own))
        ours = _Registers(*own)
        ours[_ORIG_RAX], ours[_RDI] = number, argument
        self._ask(_SETREGS, ctypes.addressof(ours))
        self._run_to_call()
        self._ask(_GETREGS, ctypes.addressof(ours))
        own[_RAX], own[_ORIG_RAX], own[_RIP] = own[_ORIG_RAX], -1, own[_RIP] - _CALL_LENGTH
        self._ask(_SETREGS, ctypes.addressof(own))
        if (result := int(ours[_RAX])) < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    def _ask(self, request: int, data: int = 0) -> None:
        _checked(_libc.ptrace(request, self._pid, None, ctypes.c_void_p(data)))

    def _run_to_call(self) -> None:
        """To the start of a system call, or from there to its end."""
        at_call = False
        while not at_call:
            self._ask(_SYSCALL, self._pending)
            self._pending, at_call = self._wait()

    def _wait(self) -> tuple[int, bool]:
        """The signal that the next stop holds back, if any, and whether that stop is at a call."""
        info = (ctypes.c_int * 32)()
        # `waitpid` could lose the news to other code of this process that waits for any child.
        while True:
            with contextlib.suppress(ProcessLookupError):
                self._ask(_GETSIGINFO, ctypes.addressof(info))
                number, _, code = info[:3]
                is_tracing = code == _AT_A_CALL or code >> 8 > 0
                return 0 if is_tracing else number, code == _AT_A_CALL
            if self._ended.poll(0) or time.monotonic() > self._deadline:
                raise ProcessLookupError("it didn't stop")
            time.sleep(0.00005)


def _take(pid: int) -> BinaryIO:
    with contextlib.ExitStack() as stack:
        pidfd = os.pidfd_open(pid)
        stack.callback(os.close, pidfd)
        tracee = _Tracee(pid, pidfd)
        stack.enter_context(tracee.held())
        theirs = tracee.call(_USERFAULTFD, os.O_CLOEXEC | _USER_MODE_ONLY)
        stack.callback(tracee.call, _CLOSE, theirs)
        ours = os.fdopen(_checked(_libc.syscall(_PIDFD_GETFD, pidfd, theirs, 0)), "rb", buffering=0)
    try:
        fcntl.ioctl(ours, _UFFDIO_API, struct.pack("3Q", _API, _WP_ASYNC | _WP_UNPOPULATED, 0))
    except OSError:
        ours.close()
        raise
    return ours


async def take(pid: int) -> BinaryIO | None:
    """The descriptor, or None where Linux is older than 6.7 or the host forbids it. The process runs on."""
    taken: Future[BinaryIO | None] = Future()
    taken.set_running_or_notify_cancel()

    def trace() -> None:
        found = None
        try:
            found = _take(pid)
        except OSError as error:
            log.info("Linux won't record the VMM's writes (%s), so snapshots will compare pages.", error)
        finally:
            taken.set_result(found)

    # Not a pool's: a traced process that dies can't be reaped until the thread that traced it has ended.
    threading.Thread(target=trace, name="zeish-tracer").start()
    return await asyncio.wrap_future(taken)
