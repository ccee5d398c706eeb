"""Finds the changed pages of a mapping by comparing, on hosts whose Linux won't record writes.

A page that the guest wrote is the process's own, and /proc/PID/pagemap says so. It stays so for ever, so
each is hashed, and a page counts as changed when its hash has.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest as digest

from zeish_kernel.store.pages import PAGE, PageWriter
from zeish_kernel.vmm.pages.mapping import BATCH, Content, Mapping, Mask, Pages
from zeish_kernel.vmm.pages.page_hashes import PageHashes

_STEP = 1 << 16


class PrivatePages:
    def __init__(self, pid: int, file: Path, size: int) -> None:
        self._mapping = Mapping(pid, file, size)
        self._hashes = PageHashes(self._mapping)
        self._saved: dict[int, bytes] = {}
        """One hash for each span of neighbouring pages, so that a span with no change is skipped at once."""
        self._unsaved: dict[int, bytes] = {}

    def capture(self, writer: PageWriter) -> None:
        """Write the pages that differ from the last settled capture. The process must not be writing."""
        self._unsaved = {}
        self._hashes.begin()
        private = np.flatnonzero(self._private())
        spans = np.split(private, np.flatnonzero(np.diff(private // BATCH)) + 1) if len(private) else []
        self._mapping.visit(spans, partial(self._compare, writer))

    def settle(self) -> None:
        self._hashes.settle()
        self._saved.update(self._unsaved)
        self._unsaved = {}

    def _private(self) -> Mask:
        private = np.zeros(self._mapping.size // PAGE, bool)
        with self._mapping.pagemap() as pagemap:
            for offset, address, size in self._mapping.spans:
                for done in range(0, size // PAGE, _STEP):
                    first, count = offset // PAGE + done, min(_STEP, size // PAGE - done)
                    entries = os.pread(pagemap.fileno(), count * 8, (address // PAGE + done) * 8)
                    flags = np.frombuffer(entries, np.uint8)[7::8]
                    present_or_swapped, of_file = flags & 0xC0, flags & 0x20
                    private[first : first + count] = (present_or_swapped != 0) & (of_file == 0)
        return private

    def _compare(self, writer: PageWriter, pages: Pages, content: Content) -> None:
        span, joint = int(pages[0]) // BATCH, digest(content.data) + digest(pages.tobytes())
        if joint != self._saved.get(span):
            self._unsaved[span] = joint
            self._hashes.store_changed(writer, pages, content)
