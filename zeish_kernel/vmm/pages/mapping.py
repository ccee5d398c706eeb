"""A file that another process maps privately, seen from outside that process."""

import ctypes
import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zeish_kernel.errors import SnapshotError
from zeish_kernel.store.pages import PAGE

Mask = np.ndarray[tuple[int], np.dtype[np.bool_]]
Pages = np.ndarray[tuple[int], np.dtype[np.int64]]
"""Page numbers, ascending."""
Content = np.ndarray[tuple[int, int], np.dtype[np.uint64]]
"""A row for each page."""

BATCH = 256
"""The most pages that are read at once. They stay in a core's cache until they are written."""
_THREADS = 4
_libc = ctypes.CDLL(None, use_errno=True)
_Vector = ctypes.c_size_t * 2


class Span(NamedTuple):
    """A part of the file that lies in one piece in the process. A VMM may map each memory slot by itself."""

    offset: int
    address: int
    size: int


class Mapping:
    def __init__(self, pid: int, file: Path, size: int) -> None:
        self.pid = pid
        self.file = file
        self.size = size
        try:
            self.spans = self._spans()
            self.pagemap().close()
        except PermissionError as error:
            raise _forbidden() from error
        self._first_pages = np.array([span.offset // PAGE for span in self.spans], np.int64)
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

    def visit(self, batches: Sequence[Pages], visit: Callable[[Pages, Content], None]) -> None:
        """Read each batch and show it to `visit`, on several threads. The process must not be writing."""
        queue = iter(batches)

        def work() -> None:
            buffer = np.empty((BATCH, PAGE // 8), np.uint64)
            for pages in queue:
                self._read(buffer.ctypes.data, pages)
                visit(pages, buffer[: len(pages)])

        helpers = min(_THREADS, len(os.sched_getaffinity(0)), 1 + len(batches) // 16) - 1
        with ThreadPoolExecutor(_THREADS) as pool:
            jobs = [pool.submit(work) for _ in range(helpers)]
            work()
            for job in jobs:
                job.result()

    def _read(self, buffer: int, pages: Pages) -> None:
        """Gather these pages of the other process, packed, into `buffer`."""
        size = len(pages) * PAGE
        bases = self._bases[np.searchsorted(self._first_pages, pages, side="right") - 1]
        if pages[-1] - pages[0] < len(pages) and bases[0] == bases[-1]:
            remote = np.array([[bases[0] + pages[0] * PAGE, size]], np.int64)
        else:
            remote = np.stack([bases + pages * PAGE, np.full(len(pages), PAGE)], axis=1)
        count, none, one = ctypes.c_ulong(len(remote)), ctypes.c_ulong(0), ctypes.c_ulong(1)
        where = ctypes.c_void_p(remote.ctypes.data)
        # A batch's size fits the `int` that ctypes takes the result for.
        if _libc.process_vm_readv(self.pid, _Vector(buffer, size), one, where, count, none) == size:
            return
        # Some containers forbid that call, and allow this slower way.
        try:
            with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
                data = b"".join(os.pread(memory.fileno(), length, at) for at, length in remote.tolist())
        except PermissionError as error:
            raise _forbidden() from error
        if len(data) != size:
            raise SnapshotError("The VMM ended while its memory was read", "restart the kernel")
        ctypes.memmove(buffer, data, size)


def _forbidden() -> SnapshotError:
    return SnapshotError(
        "This host doesn't let a process read its child's memory",
        "set the sysctl kernel.yama.ptrace_scope to 0 or 1",
    )
