"""Files whose content is still on the host. Each is sparse, and fanotify holds whoever opens it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import itertools
import mmap
import os
import struct
import threading
from collections.abc import Iterable, Iterator
from typing import IO, Any

from zeish_guest import linux
from zeish_guest.workspace.changes import Changes
from zeish_guest.workspace.record import BARE, CTIME, INODE, MTIME, SIZE, Record, Stamp
from zeish_guest.workspace.waiters import Waiter, Waiters

_INIT = 0x1 | 0x4 | 0x10 | 0x20  # close on exec, permission events, unlimited queue, unlimited marks
_ADD, _REMOVE, _IGNORE_MOUNT = 0x1, 0x2, 0x1 | 0x10 | 0x20 | 0x40
_OPEN_PERM = 0x10000
_ALLOW, _DENY = 1, 2
_EVENT = struct.Struct("IBBHQii")


def _write_inside(fd: int, at: int, data: memoryview) -> bool:
    """False if the file ends earlier, or the disk is full.

    truncate(2) opens nothing, so it isn't held, and a plain write just after it would make the file long again.
    A map can't. Linux does the copy, as our own would meet that end with SIGBUS.
    """
    skipped = at % mmap.PAGESIZE
    with contextlib.suppress(ValueError), mmap.mmap(fd, skipped + len(data), offset=at - skipped) as mapped:
        buffers = (own := bytearray(data), 0), (mapped, skipped)
        source, target = (
            struct.pack("PN", ctypes.addressof(ctypes.c_char.from_buffer(*one)), len(own)) for one in buffers
        )
        with contextlib.suppress(OSError):
            return linux.call("process_vm_writev", os.getpid(), source, 1, target, 1, 0) == len(data)
    return False


class Placeholders:
    """Each has a second name in a folder of ours, by which it is found wherever the user has moved it."""

    def __init__(self, record: Record, folder: str, lock: threading.RLock, waiters: Waiters) -> None:
        self._record, self._folder, self._lock, self._waiters = record, folder, lock, waiters
        self._filling: dict[str, os.stat_result] = {}

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key}"

    def stand_in(self, inode: int, stamp: Stamp) -> Stamp:
        """A file's stamp, without what our own second name and a fill under way do to a placeholder's."""
        if before := self._filling.get(str(inode)):
            stamp[SIZE], stamp[MTIME] = before.st_size, before.st_mtime_ns
        if str(inode) in self._record.placeholders:
            stamp[CTIME] = 0
        return stamp

    @functools.cached_property
    def _group(self) -> int:
        group = linux.call("fanotify_init", _INIT, os.O_RDONLY | os.O_CLOEXEC)
        linux.call("fanotify_mark", group, _IGNORE_MOUNT, ctypes.c_uint64(_OPEN_PERM), -1, BARE)
        threading.Thread(target=self._listen, args=(group,), daemon=True).start()
        return group

    def _mark(self, action: int, path: str) -> None:
        linux.call("fanotify_mark", self._group, action, ctypes.c_uint64(_OPEN_PERM), -1, path)

    @contextlib.contextmanager
    def made(self, full: str, step: dict[str, Any]) -> Iterator[str]:
        """Where to make the sparse file, which is guarded before it gets its name in the tree."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path("new"))
        yield self._path("new")
        os.rename(self._path("new"), self._path(key := str(os.lstat(self._path("new")).st_ino)))
        self._mark(_ADD, self._path(key))
        self._record.set("placeholders", key, [step["path"], step["version"], step["size"]])
        os.link(self._path(key), full)

    def fill(self, key: str, pieces: Iterable[memoryview], changes: Changes) -> None:
        """It keeps what a program has done to the file without opening it. After a failure it is a placeholder."""
        with self._lock:
            if not (row := self._record.placeholders.get(key)):
                return
            if (before := os.lstat(self._path(key))).st_nlink < 2 and not self._waiters.wanted(key):
                return self.drop(key)
            self._filling[key], is_whole = before, False
        try:
            with open(self._path(key), "r+b", buffering=0) as file:
                self._write(key, file, pieces, row[2])
            self._record.has_new_content = True
            is_whole = True
        finally:
            with self._lock:
                path = self._record.placeholders[key][0]
                is_clean = path in self._record.base and changes.stamp(path) == changes.agreed(path)
                before = self._filling.pop(key)
                os.utime(self._path(key), ns=(before.st_atime_ns, before.st_mtime_ns))
                if is_whole:
                    self.drop(key)
                    if is_clean:
                        changes.tree.suspect(path)
                        changes.agree(path, self._record.base[path][0], changes.stamp(path))
                    else:  # the end of our second name changes its stamp, with no event
                        for other in changes.dirty:
                            if (stamp := changes.tree.entries.get(other)) and stamp[INODE] == before.st_ino:
                                changes.tree.suspect(other)
                    changes.look(for_writers=False)
                self._record.save()

    def _write(self, key: str, file: IO[bytes], pieces: Iterable[memoryview], whole: int) -> None:
        """Once a program has set its size, no content goes past the least that it has had."""
        at, size, mtime = 0, self._filling[key].st_size, self._filling[key].st_mtime_ns
        limit = None if size == whole else size
        for piece in itertools.chain(pieces, [memoryview(b"")]):
            while True:
                now = os.fstat(file.fileno())
                if (now.st_size, now.st_mtime_ns) != (size, mtime):
                    self._filling[key] = now
                    if now.st_size != size:
                        limit, size = min(now.st_size, size if limit is None else limit), now.st_size
                rest = piece if limit is None else piece[: max(0, limit - at)]
                if rest and at + len(rest) > size:  # the host's file has grown
                    size = file.truncate(at + len(rest))
                is_written = not rest or _write_inside(file.fileno(), at, rest)
                mtime = (now := os.fstat(file.fileno())).st_mtime_ns
                if is_written:
                    break
                if now.st_size == size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            at += len(rest)
        if limit is None and at < size:
            file.truncate(at)

    def drop(self, key: str, error: int = 0) -> None:
        with self._lock:
            if key in self._record.placeholders:
                self._record.set("placeholders", key, None)
                with contextlib.suppress(FileNotFoundError):
                    self._mark(_REMOVE, self._path(key))
                    os.unlink(self._path(key))
            self._waiters.release(key, error)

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
                        self._waiters.add(Waiter(key, placeholder[:2], pid, answer))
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
