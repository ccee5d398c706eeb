"""Gives the host back the disk's blocks that deleted files had."""

from __future__ import annotations

import fcntl
import os
import struct
import time
from collections.abc import Iterator

from zeish_guest.sandboxd.calls import Call, service

DISK = "/run/zeish/disk"
_DEVICE = "/sys/block/vdb"
_WORTHWHILE = 32 << 20
_SMALLEST, _MOST = 1 << 20, 4096
_FIFREEZE, _FITHAW, _GETFSMAP = 0xC0045877, 0xC0045878, 0xC0C0583B
_EXTENT = struct.Struct("II4Q24x")
_HEAD, _BATCH = 64, 1024
_SPECIAL, _LAST, _FREE = 0x10, 0x20, 1
_WRITTEN_SECTORS, _IN_FLIGHT, _DISCARDS = 6, 8, 11

_dealt_with = 0


def _counters() -> list[int]:
    with open(f"{_DEVICE}/stat") as stat:
        return [int(word) for word in stat.read().split()]


def _stale() -> int:
    """It grows by what is deleted or overwritten."""
    disk = os.statvfs(DISK)
    return _counters()[_WRITTEN_SECTORS] * 512 + disk.f_bfree * disk.f_frsize


def begin() -> None:
    global _dealt_with
    _dealt_with = _stale()


def after_sync() -> bool:
    """Whether the host should call `disk.free_extents`, as much has been deleted on a disk that takes no discards."""
    if _stale() - _dealt_with < _WORTHWHILE:
        return False
    begin()
    with open(f"{_DEVICE}/queue/discard_max_bytes") as most:
        if not int(most.read()):
            return True
    # ext4 discards in the background after a commit, and nothing waits for that.
    before = None
    for _ in range(250):
        if (now := _counters())[_DISCARDS] == before and not now[_IN_FLIGHT]:
            break
        before = now[_DISCARDS]
        time.sleep(0.02)
    return False


def _free_extents(fd: int) -> Iterator[tuple[int, int]]:
    low, high = bytes(_EXTENT.size), _EXTENT.pack(*[(1 << 32) - 1] * 2, *[(1 << 64) - 1] * 3, 0)
    while True:
        query = bytearray(struct.pack("8xI52x", _BATCH) + low + high + bytes(_BATCH * _EXTENT.size))
        fcntl.ioctl(fd, _GETFSMAP, query)
        found = query[_HEAD + 2 * _EXTENT.size :][: struct.unpack_from("I", query, 12)[0] * _EXTENT.size]
        flags = _LAST
        for _, flags, start, owner, _, length in _EXTENT.iter_unpack(found):
            if flags & _SPECIAL and owner == _FREE and length >= _SMALLEST:
                yield start, length
        if flags & _LAST:
            return
        low = bytes(found[-_EXTENT.size :])


@service("disk.free_extents")
def free_extents(call: Call) -> None:
    """The start and length of the largest. The filesystem is frozen until the host closes the call."""
    fd = os.open(DISK, os.O_RDONLY)
    try:
        fcntl.ioctl(fd, _FIFREEZE)
        try:
            call.send({"extents": sorted(_free_extents(fd), key=lambda extent: -extent[1])[:_MOST]})
            call.receive()
        finally:
            fcntl.ioctl(fd, _FITHAW)
    finally:
        os.close(fd)
