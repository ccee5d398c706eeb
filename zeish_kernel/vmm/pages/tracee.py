"""Has a VMM make system calls for the host, by tracing its main thread for a moment."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import ClassVar, TypeVar

from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import MachineError

T = TypeVar("T")
CLOSE, MMAP, MADVISE, OPENAT, USERFAULTFD = 3, 9, 28, 257, 323

_POKEDATA, _GETREGS, _SETREGS, _DETACH, _SYSCALL = 5, 12, 13, 17, 24
_GETSIGINFO, _SEIZE, _INTERRUPT = 0x4202, 0x4206, 0x4207
_TRACESYSGOOD, _TRACESECCOMP = 1, 0x80
_AT_A_CALL = signal.SIGTRAP | 0x80
_Registers = ctypes.c_int64 * 27
_RAX, _ORIG_RAX, _RIP, _RSP = 10, 15, 16, 19
_ARGUMENTS = (14, 13, 12, 7, 9, 8)
_CALL_LENGTH = 2
_RED_ZONE = 128
_STOP_SECONDS = 10
_KILL_SECONDS = 60
"""As long as a VMM may leave its monitor or its link unanswered."""

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class TracingFailed(MachineError):
    """This VMM is of no more use. One that isn't traced, with all of its memory in one file, would do."""


class Tracee:
    """A stopped thread, which makes calls for us ahead of its own next one.

    No wait is endless. After an OSError the thread runs on as it was, and after `TracingFailed` it is dead.
    """

    _has_hung: ClassVar[bool] = False

    def __init__(self, pid: int, pidfd: int) -> None:
        self.pidfd = pidfd
        self._pid = pid
        self._ended = select.poll()
        self._ended.register(pidfd, select.POLLIN)
        self._deadline = time.monotonic() + patience(_STOP_SECONDS)
        self._pending = 0

    @classmethod
    @contextlib.contextmanager
    def held(cls, pid: int, *, trusted: bool = False) -> Iterator[Tracee]:
        """Use it only under `on_a_thread`. Only a `trusted` one may make the call that the jail keeps for a tracer."""
        if Tracee._has_hung:
            raise PermissionError("an earlier call in a VMM hung")
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, pidfd := os.pidfd_open(pid))
            tracee = cls(pid, pidfd)
            tracee._ask(_SEIZE, _TRACESYSGOOD | _TRACESECCOMP * trusted)
            tracee._ask(_INTERRUPT)
            tracee._pending = tracee._wait()[0]
            try:
                yield tracee
            finally:
                # If it isn't stopped, the end of our thread lets it go.
                with contextlib.suppress(ProcessLookupError):
                    tracee._ask(_DETACH, tracee._pending)

    def call(self, number: int, *arguments: int | bytes) -> int:
        """One of the arguments may be a text."""
        self._deadline = time.monotonic() + patience(_STOP_SECONDS)
        self._run_to_call()
        own = self._registers()
        ours = _Registers(*own)
        ours[_ORIG_RAX] = number
        for register, argument in zip(_ARGUMENTS, arguments, strict=False):
            ours[register] = self._put(own[_RSP], argument) if isinstance(argument, bytes) else argument
        self._ask(_SETREGS, ctypes.addressof(ours))
        in_time = self._finish_call()
        result = int(self._registers()[_RAX])
        own[_RAX], own[_ORIG_RAX], own[_RIP] = own[_ORIG_RAX], -1, own[_RIP] - _CALL_LENGTH
        self._ask(_SETREGS, ctypes.addressof(own))
        if result >= 0:
            return result
        if in_time:
            raise OSError(-result, os.strerror(-result))
        Tracee._has_hung = True
        raise TimeoutError(f"system call {number} hung")

    def _finish_call(self) -> bool:
        """Returns whether it ended in time. A late call is interrupted, as by a signal."""
        self._deadline = time.monotonic() + patience(_STOP_SECONDS)
        with contextlib.suppress(TimeoutError):
            self._run_to_call()
            return True
        self._deadline = time.monotonic() + patience(_KILL_SECONDS)
        self._ask(_INTERRUPT)
        with contextlib.suppress(TimeoutError):
            self._wait()
            return False
        # Let go, it would take our call's result for its own, and a late call might drop pages that are in use again.
        Tracee._has_hung = True
        signal.pidfd_send_signal(self.pidfd, signal.SIGKILL)
        raise TracingFailed(
            "The VMM was stuck in the host's Linux, and has been ended", "look for why in `dmesg`"
        )

    def run_through(self, number: int) -> None:
        """Let it go on by itself, until it has made this call."""
        while True:
            self._run_to_call()
            self._run_to_call()
            if self._registers()[_ORIG_RAX] == number:
                return

    def _put(self, stack: int, text: bytes) -> int:
        """Below what the thread uses of its stack."""
        address = (stack - _RED_ZONE - len(text) - 8) & -8
        for at in range(0, len(text) + 1, 8):
            self._ask(_POKEDATA, int.from_bytes(text[at : at + 8], "little"), address + at)
        return address

    def _registers(self) -> ctypes.Array[ctypes.c_int64]:
        registers = _Registers()
        self._ask(_GETREGS, ctypes.addressof(registers))
        return registers

    def _ask(self, request: int, data: int = 0, address: int = 0) -> None:
        checked(libc.ptrace(request, self._pid, ctypes.c_void_p(address), ctypes.c_void_p(data)))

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
            if self._ended.poll(0):
                raise ProcessLookupError("it has ended")
            if time.monotonic() > self._deadline:
                raise TimeoutError("it didn't stop")
            time.sleep(0.00005)


def on_a_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Not a pool's: a traced process that dies can't be reaped until the thread that traced it has ended."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name="zeish-tracer").start()
    return asyncio.wrap_future(done)
