"""Lets a gated folder be renamed. Linux refuses that for a mount point, without asking the gate.

So once a machine has a gate, its processes' renames and rmdirs stop in a seccomp filter. While gates stand,
sandboxd looks at their paths first, which lifts one there. A machine that has never had a gate pays nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import select
import struct
import threading
from collections.abc import Callable

from zeish_guest import linux

_SECCOMP, _PIDFD_GETFD = 317, 438
_FLAGS = 1 | 8 | 16 | 32  # all threads, with a listener, and no signal ends a wait that it has heard of
_RECEIVE, _SEND, _GO_ON = 0xC0502100, 0xC0182101, 1
_NOTICE = struct.Struct("QI4xi12x6Q")  # id, thread, the call's number and its arguments
_HERE = -100
_PATHS = {82: (0, 1), 84: (0,), 263: (1,), 264: (1, 3), 316: (1, 3)}
"""By system call: which arguments are paths. From `unlinkat` on, each has its folder before it."""
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_FILTER = (
    (_LOAD, 0, 0, 0),
    *((_IF_EQUAL, 7 - index, 0, number) for index, number in enumerate((82, 84, 264, 316))),
    (_IF_EQUAL, 0, 2, 263),
    (_LOAD, 0, 0, 32),
    (_IF_SET, 1, 0, 0x200),  # AT_REMOVEDIR
    (_RETURN, 0, 0, 0x7FFF0000),
    (_RETURN, 0, 0, 0x7FC00000),
)


def stop_here() -> int:
    """Filter this process and all that it starts. Returns the listener. Raises if it has one, or isn't root."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in _FILTER))
    return linux.call("syscall", _SECCOMP, 1, _FLAGS, struct.pack("HP", len(_FILTER), ctypes.addressof(code)))


def serve(pid: int, fd: int, has_gates: Callable[[], object]) -> None:
    """Answer the listener that a process has made."""
    process = os.pidfd_open(pid)
    try:
        listener = linux.call("syscall", _PIDFD_GETFD, process, fd, 0)
    finally:
        os.close(process)
    threading.Thread(target=_listen, args=(listener, has_gates), daemon=True).start()


def _listen(listener: int, has_gates: Callable[[], object]) -> None:
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while not poller.poll()[0][1] & select.POLLHUP:
        with contextlib.suppress(OSError):  # it has been killed
            fcntl.ioctl(listener, _RECEIVE, notice := bytearray(_NOTICE.size))
            identity, thread, number, *arguments = _NOTICE.unpack(notice)
            if has_gates() and not os.path.exists(f"/proc/self/task/{thread}"):
                threading.Thread(target=_answer, args=(listener, identity, thread, number, arguments)).start()
            else:
                _answer(listener, identity, thread, 0, [])
    os.close(listener)


def _answer(listener: int, identity: int, thread: int, number: int, arguments: list[int]) -> None:
    for index in _PATHS.get(number, ()):
        with contextlib.suppress(OSError, OverflowError), open(f"/proc/{thread}/mem", "rb", 0) as memory:
            path = os.fsdecode(os.pread(memory.fileno(), 4096, arguments[index]).partition(b"\0")[0])
            folder = ctypes.c_int(arguments[index - 1]).value if number >= 263 else _HERE
            os.lstat(os.path.join(f"/proc/{thread}/{'cwd' if folder == _HERE else f'fd/{folder}'}", path))
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", identity, 0, 0, _GO_ON))
