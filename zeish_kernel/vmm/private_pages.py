"""Which pages of a privately mapped file a process has changed, seen from outside it.

A page that the guest wrote is the process's own, and /proc/PID/pagemap says so. It stays so for ever, so
each is hashed, and a page counts as changed when its hash has.
"""

import ctypes
import errno
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest as digest

from zeish_kernel.errors import SnapshotError
from zeish_kernel.store.pages import PAGE, PageWriter

_SPAN = 256  # pages that are read at once, and skipped at once when their joint hash is the same
_THREADS = 4
_ZEROS = digest(bytes(PAGE))
_libc = ctypes.CDLL(None, use_errno=True)
_Vector = ctypes.c_size_t * 2


class _Span:
    """Hashes of some private pages, as the last snapshot has them."""

    __slots__ = ("joint", "pages")

    def __init__(self, joint: bytes, pages: bytes) -> None:
        self.joint = joint
        self.pages = pages
        """16 bytes a page. All zeros for one that is still the file's."""


_UNTOUCHED = _Span(b"", bytes(16 * _SPAN))


class PrivatePages:
    def __init__(self, pid: int, file: Path, size: int) -> None:
        self._pid = pid
        self._file = file
        self._size = size
        self._saved: dict[int, _Span] = {}
        self._unsaved: dict[int, _Span] = {}

    def capture(self, writer: PageWriter) -> None:
        """Write the pages that differ from the last settled capture. The process must not be writing."""
        self._unsaved = {}
        try:
            address = self._address()
            private = self._private(address)
        except PermissionError as error:
            raise SnapshotError(
                "This host doesn't let a process read its child's memory: "
                "set the sysctl kernel.yama.ptrace_scope to 0 or 1."
            ) from error
        spans = np.flatnonzero(private.any(axis=1)).tolist()
        queue = iter(spans)
        threads = min(_THREADS, len(os.sched_getaffinity(0)))
        with self._file.open("rb") as base, ThreadPoolExecutor(threads) as pool:
            jobs = [
                pool.submit(self._scan, queue, private, address, base.fileno(), writer)
                for _ in range(threads)
            ]
            for job in jobs:
                job.result()

    def settle(self) -> None:
        self._saved.update(self._unsaved)
        self._unsaved = {}

    def _address(self) -> int:
        inode, base_name = str(self._file.stat().st_ino), self._file.resolve().name
        for line in Path(f"/proc/{self._pid}/maps").read_text(errors="replace").splitlines():
            span, _, offset, _, number, *name = line.split()
            if number == inode and int(offset, 16) == 0 and name and name[-1].endswith(base_name):
                return int(span.partition("-")[0], 16)
        raise SnapshotError("The VMM doesn't map the guest's memory file: restart the kernel.")

    def _private(self, address: int) -> np.ndarray[tuple[int, int], np.dtype[np.bool_]]:
        private = np.zeros(self._size // PAGE, bool)
        step = 1 << 16
        with open(f"/proc/{self._pid}/pagemap", "rb", buffering=0) as pagemap:
            for first in range(0, len(private), step):
                count = min(step, len(private) - first)
                entries = os.pread(pagemap.fileno(), count * 8, (address // PAGE + first) * 8)
                flags = np.frombuffer(entries, np.uint8)[7::8]
                present_or_swapped, of_file = flags & 0xC0, flags & 0x20
                private[first : first + count] = (present_or_swapped != 0) & (of_file == 0)
        return private.reshape(-1, _SPAN)

    def _scan(
        self,
        queue: Iterator[int],
        private: np.ndarray[tuple[int, int], np.dtype[np.bool_]],
        address: int,
        base: int,
        writer: PageWriter,
    ) -> None:
        buffer = bytearray(_SPAN * PAGE)
        view = memoryview(buffer)
        start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        for number in queue:
            mask = private[number]
            pages = np.flatnonzero(mask)
            self._read(start, address + number * len(buffer), pages)
            joint = digest(view[: len(pages) * PAGE]) + np.packbits(mask).tobytes()
            old = self._saved.get(number, _UNTOUCHED)
            if joint == old.joint:
                continue
            hashes = [digest(view[at : at + PAGE]) for at in range(0, len(pages) * PAGE, PAGE)]
            new = np.frombuffer(b"".join(hashes), "V16")
            known = np.frombuffer(old.pages, "V16").copy()
            first_time = pages[known[pages] == np.void(bytes(16))]
            if len(first_time):
                known[first_time] = _file_hashes(base, number, first_time.tolist())
            changed = known[pages] != new
            known[pages] = new
            self._unsaved[number] = _Span(joint, known.tobytes())
            zero = new == np.void(_ZEROS)
            for slot, count in _runs(pages, changed & ~zero):
                writer.add(number * _SPAN + int(pages[slot]), view[slot * PAGE : (slot + count) * PAGE])
            for slot, count in _runs(pages, changed & zero):
                writer.add_zeros(number * _SPAN + int(pages[slot]), count)

    def _read(self, buffer: int, address: int, pages: np.ndarray[tuple[int], np.dtype[np.intp]]) -> None:
        """Gather these pages of the other process, packed, into `buffer`."""
        size = len(pages) * PAGE
        if len(pages) == _SPAN:
            remote = np.array([[address, size]], np.uint64)
        else:
            remote = np.stack([address + pages * PAGE, np.full(len(pages), PAGE)], axis=1)
        count, none, one = ctypes.c_ulong(len(remote)), ctypes.c_ulong(0), ctypes.c_ulong(1)
        where = ctypes.c_void_p(remote.ctypes.data)
        # A span's size fits the `int` that ctypes takes the result for.
        if _libc.process_vm_readv(self._pid, _Vector(buffer, size), one, where, count, none) == size:
            return
        # Some containers forbid that call, and allow this slower way.
        with open(f"/proc/{self._pid}/mem", "rb", buffering=0) as memory:
            data = b"".join(os.pread(memory.fileno(), length, at) for at, length in remote.tolist())
        if len(data) != size:
            raise SnapshotError("The VMM ended while its memory was read: restart the kernel.")
        ctypes.memmove(buffer, data, size)


def _is_hole(fd: int, start: int, size: int) -> bool:
    try:
        return os.lseek(fd, start, os.SEEK_DATA) >= start + size
    except OSError as error:
        return error.errno == errno.ENXIO


def _file_hashes(fd: int, span: int, pages: list[int]) -> np.ndarray[tuple[int], np.dtype[np.void]]:
    start = span * _SPAN * PAGE
    if _is_hole(fd, start, _SPAN * PAGE):
        return np.frombuffer(_ZEROS * len(pages), "V16")
    return np.frombuffer(b"".join(digest(os.pread(fd, PAGE, start + page * PAGE)) for page in pages), "V16")


def _runs(
    pages: np.ndarray[tuple[int], np.dtype[np.intp]], chosen: np.ndarray[tuple[int], np.dtype[np.bool_]]
) -> Iterator[tuple[int, int]]:
    """The first slot and the length of each stretch of chosen slots whose pages are neighbours."""
    slots = np.flatnonzero(chosen)
    if len(slots):
        starts = np.concatenate([[0], np.flatnonzero(np.diff(pages[slots]) != 1) + 1])
        yield from zip(slots[starts].tolist(), np.diff(starts, append=len(slots)).tolist(), strict=True)
