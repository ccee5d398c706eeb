"""Which files processes can write to right now. inotify says nothing of a write through a memory map."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import fcntl
import os
import stat
import struct
from collections.abc import Iterator

_PROCMAP_QUERY = 0xC0686611
_QUERY = struct.Struct("3Q2Q32x8xI4xQ8x")  # size, flags, address; start, end; the name's size and address
_WRITABLE, _SHARED, _OR_NEXT, _OF_A_FILE = 0x2, 0x8, 0x10, 0x20


class Access(enum.IntEnum):
    WRITING = 1
    """For writing only, as a log is."""
    UPDATING = 2
    """For reading and writing, as a database or a memory map is."""


def below(folder: str) -> dict[str, Access]:
    """By path from the folder."""
    prefix, found = f"{os.path.realpath(folder)}/", dict[str, Access]()
    for pid in _processes():
        with contextlib.suppress(OSError):  # it has ended
            for path, access in (*_opened(pid, prefix), *_mapped(pid, prefix)):
                path = path[len(prefix) :]
                found[path] = max(access, found.get(path, access))
    return found


def _processes() -> set[str]:
    with open("/proc/2/task/2/children") as threads_of_linux:
        return set(filter(str.isdigit, os.listdir("/proc"))) - {"1", "2", *threads_of_linux.read().split()}


def _opened(pid: str, prefix: str) -> Iterator[tuple[str, Access]]:
    folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY)
    try:
        for fd in os.listdir(folder):
            try:
                if (path := os.readlink(fd, dir_fd=folder)).startswith(prefix):
                    mode = os.lstat(fd, dir_fd=folder).st_mode
                    if mode & stat.S_IWUSR:
                        yield path, Access.UPDATING if mode & stat.S_IRUSR else Access.WRITING
            except FileNotFoundError:
                pass
    finally:
        os.close(folder)


def _mapped(pid: str, prefix: str) -> Iterator[tuple[str, Access]]:
    """Linux is asked for just these maps, since having it print a Python's thousand is slow."""
    name, flags, address = ctypes.create_string_buffer(4096), _WRITABLE | _SHARED | _OR_NEXT | _OF_A_FILE, 0
    with open(f"/proc/{pid}/maps", "rb", buffering=0) as maps, contextlib.suppress(FileNotFoundError):
        while True:
            query = _QUERY.pack(_QUERY.size, flags, address, 0, 0, len(name), ctypes.addressof(name))
            address = _QUERY.unpack(fcntl.ioctl(maps, _PROCMAP_QUERY, query))[4]
            if (path := os.fsdecode(name.value)).startswith(prefix):
                yield path, Access.UPDATING
