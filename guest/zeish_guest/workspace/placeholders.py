"""Files whose content is still on the host. Each is sparse, and fanotify holds whoever opens it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import struct
import threading

from zeish_guest import linux
from zeish_guest.workspace.record import BARE, FOLDER, Record
from zeish_guest.workspace.waiters import Waiter, waiters

_INIT = 0x1 | 0x4 | 0x10 | 0x20  # close on exec, permission events, unlimited queue, unlimited marks
_ADD, _REMOVE, _IGNORE_MOUNT = 0x1, 0x2, 0x1 | 0x10 | 0x20 | 0x40
_OPEN_PERM = 0x10000
_ALLOW, _DENY = 1, 2
_EVENT = struct.Struct("IBBHQii")


class Placeholders:
    """Each has a second name in a folder of ours, by which it is found wherever the user has moved it."""

    def __init__(self, record: Record, lock: threading.RLock) -> None:
        self._record = record
        self._lock = lock
        for key in list(record.placeholders):
            try:
                self._mark(_ADD, self.path(key))
            except FileNotFoundError:
                record.set("placeholders", key, None)

    @staticmethod
    def path(key: str) -> str:
        return f"{BARE}{FOLDER}/{key}"

    @functools.cached_property
    def _group(self) -> int:
        group = linux.call("fanotify_init", _INIT, os.O_RDONLY | os.O_CLOEXEC)
        linux.call("fanotify_mark", group, _IGNORE_MOUNT, ctypes.c_uint64(_OPEN_PERM), -1, BARE)
        threading.Thread(target=self._listen, args=(group,), daemon=True).start()
        return group

    def _mark(self, action: int, path: str) -> None:
        linux.call("fanotify_mark", self._group, action, ctypes.c_uint64(_OPEN_PERM), -1, path)

    def adopt(self, made: str, inode: int, source: str, path: str, mtime: int) -> str:
        """Guard a sparse file that has been made in our folder. Returns its name there."""
        key = str(inode)
        os.rename(made, self.path(key))
        self._mark(_ADD, self.path(key))
        self._record.set("placeholders", key, [source, path, mtime])
        return self.path(key)

    def drop(self, key: str, error: int = 0) -> None:
        with self._lock:
            if key in self._record.placeholders:
                self._record.set("placeholders", key, None)
                with contextlib.suppress(FileNotFoundError):
                    self._mark(_REMOVE, self.path(key))
                    os.unlink(self.path(key))
            waiters.release(key, error)

    def _listen(self, group: int) -> None:
        while True:
            try:
                events = os.read(group, 64 * _EVENT.size)
            except OSError:  # Linux has denied an open for which it could give us no descriptor
                continue
            for *_, fd, pid in _EVENT.iter_unpack(events):
                key, answer = str(os.fstat(fd).st_ino), functools.partial(self._answer, fd)
                with self._lock:
                    if placeholder := self._record.placeholders.get(key):
                        waiters.add(Waiter(key, placeholder[0], pid, answer))
                    else:
                        answer(0)

    def _answer(self, fd: int, error: int) -> None:
        try:
            os.write(self._group, struct.pack("iI", fd, _DENY if error else _ALLOW))
        except OSError as failure:
            if failure.errno != errno.ENOENT:  # the process has been killed
                raise
        finally:
            os.close(fd)
