"""Finds the changed pages of a mapping from Linux's own record, so a capture reads only those.

Each page that a capture takes is write-protected. The next write lifts that inside Linux, with no word to
anyone, and PAGEMAP_SCAN lists the private pages that have no protection. A mark that Linux loses means
only that a page is stored again.
"""

import ctypes
import fcntl
import struct
from functools import partial
from typing import BinaryIO

import numpy as np

from zeish_kernel.store.pages import PAGE, PageWriter
from zeish_kernel.vmm.mapping import BATCH, Mapping, store

_UFFDIO_REGISTER, _MODE_WP = 0xC020AA00, 2
_PAGEMAP_SCAN = 0xC0606610
_PROTECT_MATCHING, _REQUIRE_ASYNC = 1, 2
_WRITTEN, _FILE, _PRESENT, _SWAPPED = 2, 4, 8, 16
_REGIONS = 4096


class _Scan(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("size", "flags", "start", "end", "walk_end", "vec", "vec_len", "max_pages"),
            *("inverted", "all_of", "any_of", "returned"),
        )
    )


class WrittenPages:
    def __init__(self, mapping: Mapping, userfault: BinaryIO) -> None:
        """Raises OSError if Linux won't watch this mapping. It watches for as long as `userfault` is open.

        Make one no sooner than it is needed: a watched file is mapped in a page at a time, which slows a start.
        """
        self._mapping = mapping
        self._unsaved = np.zeros(mapping.size // PAGE, bool)
        self._trusted = True
        fcntl.ioctl(
            userfault, _UFFDIO_REGISTER, struct.pack("4Q", mapping.address, mapping.size, _MODE_WP, 0)
        )
        self._scan(mapping.address + PAGE)

    def capture(self, writer: PageWriter) -> None:
        """Write the pages written since the last settled capture. The process must not be writing."""
        self._scan(self._mapping.address + self._mapping.size)
        pages = np.flatnonzero(self._unsaved)
        batches = [pages[first : first + BATCH] for first in range(0, len(pages), BATCH)]
        self._mapping.visit(batches, partial(store, writer))

    def settle(self) -> None:
        self._unsaved[:] = False

    def _scan(self, end: int) -> None:
        """Move Linux's marks into `_unsaved`. One that fails may lose some, so the next takes every private page."""
        base, regions = self._mapping.address, np.empty((_REGIONS, 3), np.int64)
        scan = _Scan(ctypes.sizeof(_Scan), _PROTECT_MATCHING | _REQUIRE_ASYNC, base, end)
        scan.vec, scan.vec_len, scan.returned = regions.ctypes.data, _REGIONS, _WRITTEN
        scan.inverted, scan.any_of = _FILE, _PRESENT | _SWAPPED
        scan.all_of = _FILE | (_WRITTEN if self._trusted else 0)
        self._trusted = False
        with self._mapping.pagemap() as pagemap:
            while scan.start < end:
                count = fcntl.ioctl(pagemap, _PAGEMAP_SCAN, scan)
                for first, last in ((regions[:count, :2] - base) // PAGE).tolist():
                    self._unsaved[first:last] = True
                scan.start = scan.walk_end
        self._trusted = True
