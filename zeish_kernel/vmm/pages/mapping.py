"""A file that another process maps privately, seen from outside that process."""

import ctypes
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zeish_kernel.errors import SnapshotError
from zeish_kernel.store.pages import PAGE, Content, zeros_apart
from zeish_kernel.vmm.pages.tracee import libc

Mask = np.ndarray[tuple[int], np.dtype[np.bool_]]
Pages = np.ndarray[tuple[int], np.dtype[np.int64]]
"""Page numbers, ascending."""

BATCH = 256
"""The most pages that are read at once. They stay in a core's cache until they are written."""
_MAX_VECTORS = 1024
_PAGEMAP_STEP = 1 << 16
_Vector = ctypes.c_size_t * 2
_Vectors = np.ndarray[tuple[int, int], np.dtype[np.int64]]


class Span(NamedTuple):
    """A part of the file that lies in one piece in the process. A VMM may map each memory slot by itself."""

    offset: int
    address: int
    size: int


class Mapping:
    """Make it before anything is mapped over the file."""

    def __init__(self, pid: int, file: Path, size: int) -> None:
        self.pid = pid
        self.file = file
        self.size = size
        try:
            self.spans = self._spans()
            self.pagemap().close()
        except PermissionError as error:
            raise _forbidden() from error
        self._starts = np.array([span.offset for span in self.spans], np.int64)
        self._bases = np.array([span.address - span.offset for span in self.spans], np.int64)

    def _spans(self) -> list[Span]:
        inode, base_name = str(self.file.stat().st_ino), self.file.resolve().name
        spans = []
        for line in Path(f"/proc/{self.pid}/maps").read_text(errors="replace").splitlines():
            place, _, offset, _, number, *name = line.split()
            if number == inode and name and name[-1].endswith(base_name):
                start, end = (int(address, 16) for address in place.split("-"))
                spans.append(Span(int(offset, 16), start, end - start))
        spans.sort()
        if [*(span.offset for span in spans), self.size] != [0, *(span.offset + span.size for span in spans)]:
            raise SnapshotError("The VMM doesn't map the guest's memory file", "restart the kernel")
        return spans

    def pagemap(self) -> io.FileIO:
        return io.FileIO(f"/proc/{self.pid}/pagemap")

    def within(self, start: int, end: int) -> list[Span]:
        """Where this part of the file is."""
        parts = (
            (max(start, offset), min(end, offset + size), address - offset)
            for offset, address, size in self.spans
        )
        return [Span(first, base + first, last - first) for first, last, base in parts if first < last]

    def private(self, *, swapped: bool = True) -> Pages:
        """Every page that the process has written. One that it dropped under a write mark shows as `swapped`."""
        found = []
        with self.pagemap() as pagemap:
            for offset, address, size in self.spans:
                for done in range(0, size // PAGE, _PAGEMAP_STEP):
                    count = min(_PAGEMAP_STEP, size // PAGE - done)
                    entries = os.pread(pagemap.fileno(), count * 8, (address // PAGE + done) * 8)
                    flags = np.frombuffer(entries, np.uint8)[7::8]
                    in_use, of_file = flags & (0xC0 if swapped else 0x80), flags & 0x20
                    found.append(offset // PAGE + done + np.flatnonzero((in_use != 0) & (of_file == 0)))
        return np.concatenate(found)

    def read(self, batches: Iterable[Pages]) -> Iterator[tuple[Pages, Content]]:
        """Each batch with its content, which the next overwrites. The process must not be writing."""
        buffer = np.frombuffer(zeros_apart(BATCH * PAGE), np.uint64).reshape(BATCH, -1)
        for pages in batches:
            self._read(buffer.ctypes.data, self._vectors(pages * PAGE, PAGE))
            yield pages, buffer[: len(pages)]

    def gather(self, offsets: Pages, size: int) -> np.ndarray[tuple[int, int], np.dtype[np.uint8]]:
        """A row of `size` bytes from each offset of the file."""
        rows = np.empty((len(offsets), size), np.uint8)
        for first in range(0, len(offsets), _MAX_VECTORS):
            self._read(rows[first:].ctypes.data, self._vectors(offsets[first : first + _MAX_VECTORS], size))
        return rows

    def write(self, pages: Pages, content: Content) -> None:
        for first in range(0, len(pages), _MAX_VECTORS):
            remote = self._vectors(pages[first : first + _MAX_VECTORS] * PAGE, PAGE)
            if not self._transfer("process_vm_writev", content[first:].ctypes.data, remote):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def _vectors(self, offsets: Pages, size: int) -> _Vectors:
        """An address and a length for each run of pieces that are neighbours in the process."""
        addresses = offsets + self._bases[np.searchsorted(self._starts, offsets, side="right") - 1]
        firsts = np.flatnonzero(np.diff(addresses, prepend=0) != size)
        return np.stack([addresses[firsts], np.diff(firsts, append=len(addresses)) * size], axis=1)

    def _transfer(self, call: str, buffer: int, remote: _Vectors) -> bool:
        size = int(remote[:, 1].sum())
        count, none, one = ctypes.c_ulong(len(remote)), ctypes.c_ulong(0), ctypes.c_ulong(1)
        where = ctypes.c_void_p(remote.ctypes.data)
        # A batch's size fits the `int` that ctypes takes the result for.
        return bool(getattr(libc, call)(self.pid, _Vector(buffer, size), one, where, count, none) == size)

    def _read(self, buffer: int, remote: _Vectors) -> None:
        """Gather these pieces of the other process, packed, into `buffer`."""
        if self._transfer("process_vm_readv", buffer, remote):
            return
        # Some containers forbid that call, and allow this slower way.
        try:
            with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
                data = b"".join(os.pread(memory.fileno(), length, at) for at, length in remote)
        except PermissionError as error:
            raise _forbidden() from error
        if len(data) != remote[:, 1].sum():
            raise SnapshotError("The VMM ended while its memory was read", "restart the kernel")
        ctypes.memmove(buffer, data, len(data))


def _forbidden() -> SnapshotError:
    return SnapshotError(
        "This host doesn't let a process read its child's memory",
        "set the sysctl kernel.yama.ptrace_scope to 0 or 1",
    )
