"""Finds the changed pages of a mapping from Linux's own record, so a capture reads only those.

Each page that a capture takes is write-protected. The next write lifts that inside Linux, with no word to
anyone, and PAGEMAP_SCAN lists the pages that have no protection. A mark that Linux loses means
only that a page is looked at again.
"""

import ctypes
import fcntl
import struct
from typing import BinaryIO

import numpy as np

from zeish_kernel.store.pages import PAGE, PageWriter
from zeish_kernel.vmm.pages.mapping import BATCH, Mask, Span
from zeish_kernel.vmm.pages.memory import GuestMemory
from zeish_kernel.vmm.pages.page_hashes import PageHashes

_UFFDIO_REGISTER, _MODE_WP = 0xC020AA00, 2
_PAGEMAP_SCAN = 0xC0606610
_PROTECT_MATCHING, _REQUIRE_ASYNC = 1, 2
_WRITTEN, _FILE, _PRESENT, _SWAPPED = 2, 4, 8, 16
_REGIONS = 4096
_FEW = 4096


class _Scan(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("size", "flags", "start", "end", "walk_end", "vec", "vec_len", "max_pages"),
            *("inverted", "all_of", "any_of", "returned"),
        )
    )


class WrittenPages:
    def __init__(self, memory: GuestMemory, userfault: BinaryIO) -> None:
        """Raises OSError if Linux won't watch this mapping. It watches for as long as `userfault` is open.

        Make one no sooner than it is needed: a watched file is mapped in a page at a time, which slows a start.
        """
        self._mapping = mapping = memory.mapping
        self._unsaved = np.zeros(memory.size // PAGE, bool)
        self._hashes = PageHashes(memory)
        for span in mapping.spans:
            fcntl.ioctl(userfault, _UFFDIO_REGISTER, struct.pack("4Q", span.address, span.size, _MODE_WP, 0))
        self._scan([mapping.spans[0]._replace(size=PAGE)])

    def capture(self, writer: PageWriter) -> None:
        """Write the pages changed since the last settled capture. The process must not be writing."""
        try:
            self._unsaved |= self._scan(self._mapping.spans, all_of=_WRITTEN, protect=True)
            # A page that was only read has no protection at first either. Asking for those is ten times slower.
            if many := bool(np.count_nonzero(self._unsaved) > _FEW):
                self._unsaved &= self._scan(self._mapping.spans, none_of=_FILE)
        except OSError:  # marks may be lost, so every page that was ever written is compared
            self._unsaved[self._mapping.private()], many = True, False
        pages, _ = self._hashes.begin(writer, np.flatnonzero(self._unsaved))
        batches = (pages[first : first + BATCH] for first in range(0, len(pages), BATCH))
        for batch, content in self._mapping.read(batches):
            # A long stretch that was all written is data, where hashing would seldom save a page.
            is_bulk = many and len(batch) == BATCH and batch[-1] - batch[0] < BATCH
            (self._hashes.store_all if is_bulk else self._hashes.store_changed)(writer, batch, content)

    def settle(self) -> None:
        self._hashes.settle()
        self._unsaved[:] = False

    def _scan(self, spans: list[Span], *, all_of: int = 0, none_of: int = 0, protect: bool = False) -> Mask:
        """The pages in use that are of these kinds."""
        regions = np.empty((_REGIONS, 3), np.int64)
        scan = _Scan(ctypes.sizeof(_Scan), _REQUIRE_ASYNC | _PROTECT_MATCHING * protect)
        scan.vec, scan.vec_len, scan.returned = regions.ctypes.data, _REGIONS, _PRESENT
        scan.inverted, scan.all_of, scan.any_of = none_of, all_of | none_of, _PRESENT | _SWAPPED
        found = np.zeros(self._mapping.size // PAGE, bool)
        with self._mapping.pagemap() as pagemap:
            for offset, address, size in spans:
                scan.start, scan.end = address, address + size
                while scan.start < scan.end:
                    count = fcntl.ioctl(pagemap, _PAGEMAP_SCAN, scan)
                    for first, last in ((regions[:count, :2] - address + offset) // PAGE).tolist():
                        found[first:last] = True
                    scan.start = scan.walk_end
        return found
