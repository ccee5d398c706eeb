"""Finds the changed pages of a mapping by comparing, on hosts whose Linux won't record writes.

A page that the guest wrote is the process's own, and /proc/PID/pagemap says so. It stays so for ever, so
each is hashed, and a page counts as changed when its hash has.
"""

import errno
import os
from functools import partial

import numpy as np
from xxhash import xxh3_128_digest as digest

from zeish_kernel.store.pages import PAGE, PageWriter
from zeish_kernel.vmm.mapping import BATCH, Content, Mapping, Mask, Pages, store

_SPAN = BATCH  # neighbouring pages
_ZEROS = digest(bytes(PAGE))


class _Span:
    """Hashes of some private pages, as the last snapshot has them."""

    __slots__ = ("joint", "pages")

    def __init__(self, joint: bytes, pages: bytes) -> None:
        self.joint = joint
        """Of all of them, so that a span with no change is skipped at once."""
        self.pages = pages
        """16 bytes a page. All zeros for one that is still the file's."""


_UNTOUCHED = _Span(b"", bytes(16 * _SPAN))


class PrivatePages:
    def __init__(self, mapping: Mapping) -> None:
        self._mapping = mapping
        self._saved: dict[int, _Span] = {}
        self._unsaved: dict[int, _Span] = {}

    def capture(self, writer: PageWriter) -> None:
        """Write the pages that differ from the last settled capture. The process must not be writing."""
        self._unsaved = {}
        private = np.flatnonzero(self._private())
        spans = np.split(private, np.flatnonzero(np.diff(private // _SPAN)) + 1) if len(private) else []
        with self._mapping.file.open("rb") as base:
            self._mapping.visit(spans, partial(self._compare, base.fileno(), writer))

    def settle(self) -> None:
        self._saved.update(self._unsaved)
        self._unsaved = {}

    def _private(self) -> Mask:
        private = np.zeros(self._mapping.size // PAGE, bool)
        step = 1 << 16
        with self._mapping.pagemap() as pagemap:
            for first in range(0, len(private), step):
                count = min(step, len(private) - first)
                entries = os.pread(pagemap.fileno(), count * 8, (self._mapping.address // PAGE + first) * 8)
                flags = np.frombuffer(entries, np.uint8)[7::8]
                present_or_swapped, of_file = flags & 0xC0, flags & 0x20
                private[first : first + count] = (present_or_swapped != 0) & (of_file == 0)
        return private

    def _compare(self, base: int, writer: PageWriter, numbers: Pages, content: Content) -> None:
        span, pages = int(numbers[0]) // _SPAN, numbers % _SPAN
        joint = digest(content.data) + digest(pages.tobytes())
        old = self._saved.get(span, _UNTOUCHED)
        if joint == old.joint:
            return
        new = np.frombuffer(b"".join(digest(page.data) for page in content), "V16")
        known = np.frombuffer(old.pages, "V16").copy()
        first_time = pages[known[pages] == np.void(bytes(16))]
        if len(first_time):
            known[first_time] = _file_hashes(base, span, first_time.tolist())
        changed = known[pages] != new
        known[pages] = new
        self._unsaved[span] = _Span(joint, known.tobytes())
        store(writer, *((numbers, content) if changed.all() else (numbers[changed], content[changed])))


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
