"""One data folder's FUSE filesystem. The structures are those of Linux's `fuse.h`, version 7.39."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zeish_guest import linux
from zeish_guest.data_folders.questions import questions
from zeish_guest.data_folders.read_ahead import LARGEST, Reader

_REQUEST = struct.Struct("IIQQ16x")  # length, opcode, unique, node
_READ_IN = struct.Struct("QQI")  # handle, offset, size
_LOOKUP, _FORGET, _GETATTR, _READLINK, _OPEN, _READ, _STATFS, _RELEASE = 1, 2, 3, 5, 14, 15, 17, 18
_INIT, _OPENDIR, _READDIR, _RELEASEDIR, _INTERRUPT, _BATCH_FORGET = 26, 27, 28, 29, 36, 42
_FLAGS = 1 | 1 << 18 | 1 << 22 | 1 << 30  # reads and lookups at once, large reads, a second word of flags
_MAP_DIRECT_FILES = 1 << 4
_DIRECT = 1
_READ_ONLY, _DETACH = 1 | 2 | 4, 2  # with no setuid and no devices
_FRESH_SECONDS = 1
_BUFFER = 128 << 10
"""What programs take as the best size for a read."""
_TYPES = {"d": stat.S_IFDIR, "f": stat.S_IFREG, "l": stat.S_IFLNK}


def _inode(path: str) -> int:
    return hash(path) & (1 << 62) - 1 or 1


def _attributes(path: str, answer: dict[str, Any]) -> bytes:
    size, (seconds, nanoseconds) = answer["size"], divmod(max(0, answer["mtime"]), 10**9)
    mode = _TYPES[answer["type"]] | (0o555 if answer["executable"] else 0o444)
    times = *[seconds] * 3, *[nanoseconds] * 3
    return struct.pack("6Q5I12xI4x", _inode(path), size, (size + 511) // 512, *times, mode, 1, _BUFFER)


@dataclass
class _Node:
    path: str
    lookups: int = 0


class Filesystem:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._nodes = {1: _Node(folder)}
        self._numbers: dict[str, int] = {}
        self._new_numbers = itertools.count(2)
        self._readers: dict[int, Reader] = {}
        self._listings: dict[int, tuple[str, list[bytes]]] = {}
        os.makedirs(folder, exist_ok=True)
        self._device = open("/dev/fuse", "r+b", buffering=0)  # noqa: SIM115
        options = f"fd={self._device.fileno()},rootmode=40000,user_id=0,group_id=0,allow_other"
        linux.call("mount", "zeish-data", folder, "fuse", _READ_ONLY, options)
        threading.Thread(target=self._serve, daemon=True).start()

    def unmount(self) -> None:
        with contextlib.suppress(OSError):
            linux.call("umount2", self._folder, _DETACH)
            os.rmdir(self._folder)

    def _serve(self) -> None:
        with contextlib.suppress(OSError):  # ENODEV, once it is unmounted and its last file is closed
            while True:
                request = os.read(self._device.fileno(), 1 << 14)
                _, opcode, unique, node = _REQUEST.unpack_from(request)
                self._handle(opcode, unique, node, request[_REQUEST.size :])

    def _reply(self, unique: int, error: int, *body: bytes | memoryview) -> None:
        with contextlib.suppress(OSError):  # the process has been killed
            os.writev(
                self._device.fileno(), [struct.pack("IiQ", 16 + sum(map(len, body)), -error, unique), *body]
            )

    def _ask(
        self, unique: int, op: str, path: str, body: Callable[[dict[str, Any], memoryview], bytes]
    ) -> None:
        def heard(answer: dict[str, Any], data: memoryview) -> None:
            if error := answer.get("errno"):
                self._reply(unique, error)
            else:
                self._reply(unique, 0, body(answer, data))

        questions.ask(heard, op=op, path=path)

    def _handle(self, opcode: int, unique: int, node: int, body: bytes) -> None:
        path = self._nodes[node].path if node in self._nodes else ""
        if opcode == _READ:
            handle, offset, size = _READ_IN.unpack_from(body)
            self._readers[handle].read(offset, size, lambda error, data: self._reply(unique, error, *data))
        elif opcode == _LOOKUP:
            inner = f"{path}/{os.fsdecode(body[:-1])}"
            self._ask(unique, "stat", inner, lambda answer, _: self._entry(inner, answer))
        elif opcode == _GETATTR:
            fresh = struct.pack("Q8x", _FRESH_SECONDS)
            self._ask(unique, "stat", path, lambda answer, _: fresh + _attributes(path, answer))
        elif opcode == _READLINK:
            self._ask(unique, "stat", path, lambda answer, _: os.fsencode(answer.get("target", "")))
        elif opcode == _OPEN:
            self._readers[unique] = Reader(path)
            self._reply(unique, 0, struct.pack("QI4x", unique, _DIRECT))
        elif opcode == _OPENDIR:
            self._ask(unique, "list", path, lambda _, names: self._open_folder(unique, path, names))
        elif opcode == _READDIR:
            self._reply(unique, 0, self._entries(*_READ_IN.unpack_from(body)))
        elif opcode in (_RELEASE, _RELEASEDIR):
            self._listings.pop(handle := int.from_bytes(body[:8], "little"), None)
            if reader := self._readers.pop(handle, None):
                reader.close()
            self._reply(unique, 0)
        elif opcode == _FORGET:
            self._forget(node, *struct.unpack_from("Q", body))
        elif opcode == _BATCH_FORGET:
            for forgotten in struct.iter_unpack("QQ", body[8:]):
                self._forget(*forgotten)
        elif opcode == _INIT:
            limits = LARGEST, _FLAGS, 0, 0, 4096, 1, LARGEST >> 12, 0, _MAP_DIRECT_FILES
            self._reply(unique, 0, struct.pack("4I2H2I2HI28x", 7, 39, *limits))
        elif opcode == _STATFS:
            self._reply(unique, 0, struct.pack("40x3I28x", 4096, 255, 4096))
        elif opcode != _INTERRUPT:
            self._reply(unique, errno.ENOSYS)

    def _entry(self, path: str, answer: dict[str, Any]) -> bytes:
        with self._lock:
            if not (number := self._numbers.get(path)):
                number = self._numbers[path] = next(self._new_numbers)
                self._nodes[number] = _Node(path)
            self._nodes[number].lookups += 1
        return struct.pack("4Q8x", number, 0, _FRESH_SECONDS, _FRESH_SECONDS) + _attributes(path, answer)

    def _forget(self, number: int, lookups: int) -> None:
        with self._lock:
            if number != 1 and (node := self._nodes.get(number)):
                node.lookups -= lookups
                if node.lookups <= 0:
                    del self._nodes[number], self._numbers[node.path]

    def _open_folder(self, handle: int, path: str, names: memoryview) -> bytes:
        """Each name has its type's letter before it, and a zero byte after."""
        self._listings[handle] = path, [b"d.", b"d..", *bytes(names).split(b"\0")[:-1]]
        return struct.pack("Q8x", handle)

    def _entries(self, handle: int, offset: int, size: int) -> bytes:
        (path, names), packed = self._listings[handle], bytearray()
        for index in range(offset, len(names)):
            kind, name = _TYPES[chr(names[index][0])] >> 12, names[index][1:]
            inode = _inode(f"{path}/{os.fsdecode(name)}")
            entry = struct.pack("QQII", inode, index + 1, len(name), kind) + name + bytes(-len(name) % 8)
            if len(packed) + len(entry) > size:
                break
            packed += entry
        return bytes(packed)
