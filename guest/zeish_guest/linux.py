"""The system calls that the standard library lacks. The host watches its folders with `Inotify` too."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import struct
from collections.abc import Iterator

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 2, 4, 8, 0x40, 0x80, 0x100, 0x200
OPEN, OVERFLOW, IGNORED, IS_FOLDER = 0x20, 0x4000, 0x8000, 0x40000000
_CHANGES = MODIFY | ATTRIB | CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE
_PR_SET_NAME, _MS_BIND = 15, 0x1000
_EVENT = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *args: object) -> int:
    result: int = getattr(_libc, name)(*(os.fsencode(a) if isinstance(a, str) else a for a in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def bind(source: str, target: str) -> None:
    call("mount", source, target, None, _MS_BIND, None)


def writeback_failed(folder: str) -> bool:
    """Whether a filesystem has failed to write something since this was last asked."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        return bool(_libc.syncfs(fd))
    finally:
        os.close(fd)


def set_name(name: str) -> None:
    """Set the name that `ps` shows for this process, and that `pkill` and `killall` match."""
    call("prctl", _PR_SET_NAME, name, 0, 0, 0)


class Inotify:
    def __init__(self, mask: int = _CHANGES) -> None:
        self._mask = mask
        self._fd = call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._labels: dict[int, str] = {}
        self._poller = select.poll()
        self._poller.register(self._fd, select.POLLIN)

    def watch(self, folder: str, label: str) -> None:
        """Watching a folder again, as after a move, changes its label."""
        self._labels[call("inotify_add_watch", self._fd, folder, self._mask)] = label

    def fileno(self) -> int:
        return self._fd

    def has_events(self) -> bool:
        return bool(self._poller.poll(0))

    def events(self) -> Iterator[tuple[str, str, int]]:
        """The folder's label, the name in it and the mask of each event so far. It never waits."""
        while True:
            try:
                data, at = os.read(self._fd, 1 << 16), 0
            except BlockingIOError:
                return
            while at < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, at)
                at += _EVENT.size + length
                if mask & IGNORED:
                    self._labels.pop(watch, None)
                elif mask & OVERFLOW or watch in self._labels:
                    yield self._labels.get(watch, ""), os.fsdecode(data[at - length : at].rstrip(b"\0")), mask

    def discard_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while len(os.read(self._fd, 1 << 20)) > 1 << 19:
                pass

    def close(self) -> None:
        """A thread that still has it must not read whatever gets its number next, such as a command's output."""
        if (fd := self._fd) >= 0:
            self._fd = -1
            self._poller.unregister(fd)
            os.close(fd)
