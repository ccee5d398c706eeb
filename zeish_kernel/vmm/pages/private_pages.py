"""Finds the changed pages of a mapping by comparing, on hosts whose Linux won't record writes.

A page that the guest wrote is the process's own, and /proc/PID/pagemap says so. It stays so for ever, so
each is hashed, and a page counts as changed when its hash has.
"""

import numpy as np
from xxhash import xxh3_128_digest as digest

from zeish_kernel.store.pages import PageWriter
from zeish_kernel.vmm.pages.mapping import BATCH
from zeish_kernel.vmm.pages.memory import GuestMemory
from zeish_kernel.vmm.pages.page_hashes import PageHashes


class PrivatePages:
    def __init__(self, memory: GuestMemory) -> None:
        self._mapping = memory.mapping
        self._hashes = PageHashes(memory)
        self._saved: dict[int, bytes] = {}
        """One hash for each span of neighbouring pages, so that a span with no change is skipped at once."""
        self._unsaved: dict[int, bytes] = {}

    def capture(self, writer: PageWriter) -> None:
        """Write the pages that differ from the last settled capture. The process must not be writing."""
        private, zeroed = self._hashes.begin(writer, self._mapping.private())
        # The same content may come back to freed pages, and must then be stored again.
        self._unsaved = dict.fromkeys(np.unique(zeroed // BATCH).tolist(), b"")
        spans = np.split(private, np.flatnonzero(np.diff(private // BATCH)) + 1) if len(private) else []
        for pages, content in self._mapping.read(spans):
            span, joint = int(pages[0]) // BATCH, digest(content.data) + digest(pages.tobytes())
            if joint != self._saved.get(span):
                self._unsaved[span] = joint
                self._hashes.store_changed(writer, pages, content)

    def settle(self) -> None:
        self._hashes.settle()
        self._saved.update(self._unsaved)
        self._unsaved = {}
