"""Folders whose entries are still on the host.

Even placeholders take too long for 50,000 files, and fanotify can't hold a lookup. So an empty FUSE
filesystem stands on such a folder, and holds whoever looks at it. Once the folder is full the gate is
unmounted and answers ESTALE, on which Linux walks the path again and finds the real files.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import struct
import threading

from zeish_guest import linux
from zeish_guest.workspace.waiters import Waiter, Waiters

_REQUEST = struct.Struct("IIQQIII")  # length, opcode, unique, node, uid, gid, pid
_INIT = 26
_UNANSWERED = (2, 36, 42)  # forget, interrupt, batch forget
_DETACH = 2


class Gate:
    def __init__(self, folder: str, key: str, waiters: Waiters) -> None:
        self._key, self._waiters = key, waiters
        self._lock = threading.Lock()
        self._lifted = False
        self._device = os.open("/dev/fuse", os.O_RDWR)
        try:
            options = f"fd={self._device},rootmode=40000,user_id=0,group_id=0,allow_other"
            linux.call("mount", "zeish", folder, "fuse", 0, options)
        except OSError:
            os.close(self._device)
            raise
        threading.Thread(target=self._serve, daemon=True).start()
        self._mount = os.open(folder, os.O_PATH)

    @property
    def folder(self) -> str:
        """Where it stands now: the user may have moved a folder above it."""
        return os.readlink(f"/proc/self/fd/{self._mount}")

    def rename(self, key: str) -> None:
        """Whoever waits walks the path again."""
        with self._lock:
            self._waiters.release(self._key)
            self._key = key

    def lift(self) -> None:
        with contextlib.suppress(OSError):  # the user has unmounted it
            linux.call("umount2", f"/proc/self/fd/{self._mount}", _DETACH)
        with self._lock:
            self._lifted = True
            self._waiters.release(self._key)
        os.close(self._mount)

    def _serve(self) -> None:
        with contextlib.suppress(OSError):  # ENODEV, once the last user has left the unmounted gate
            while True:
                _, opcode, unique, _, _, _, pid = _REQUEST.unpack_from(os.read(self._device, 1 << 14))
                self._handle(opcode, unique, pid)
        with self._lock:
            self._waiters.release(self._key)
            os.close(self._device)

    def _handle(self, opcode: int, unique: int, pid: int) -> None:
        if opcode == _INIT:
            self._reply(unique, 0, struct.pack("IIIIHHI40x", 7, 31, 0, 0, 0, 0, 4096))
        elif opcode not in _UNANSWERED:
            with self._lock:
                if self._lifted:
                    self._send_back(unique, 0)
                else:
                    self._waiters.add(Waiter(self._key, [], pid, functools.partial(self._send_back, unique)))

    def _send_back(self, unique: int, error: int) -> None:
        self._reply(unique, error or errno.ESTALE)

    def _reply(self, unique: int, error: int, body: bytes = b"") -> None:
        with contextlib.suppress(OSError):  # the process has been killed
            os.write(self._device, struct.pack("IiQ", 16 + len(body), -error, unique) + body)
