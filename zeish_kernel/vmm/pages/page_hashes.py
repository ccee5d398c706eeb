"""Tells the pages that have changed from those that were only written, as half are in a Python guest."""

import errno
import os

import numpy as np
from xxhash import xxh3_128_digest as digest

from zeish_kernel.store.pages import PAGE, Content, Hashes, PageWriter, hashes_of, zeros_apart
from zeish_kernel.vmm.pages.free_pages import BLOCK
from zeish_kernel.vmm.pages.mapping import Pages
from zeish_kernel.vmm.pages.memory import GuestMemory

_AS_IN_THE_FILE, _UNKNOWN = np.void(bytes(16)), np.void(b"?" * 16)
_ZEROS = digest(bytes(PAGE))


class PageHashes:
    """What each page held at the last settled capture."""

    def __init__(self, memory: GuestMemory) -> None:
        self._memory = memory
        self._saved = np.frombuffer(zeros_apart(memory.size // PAGE * 16), "V16")
        self._unsaved: list[tuple[Pages, Hashes | np.void]] = []
        if overlay := memory.overlay:
            for stretch in overlay.stretches:
                self._saved[stretch.page : stretch.page + stretch.pages] = _UNKNOWN
            self._saved[overlay.scattered] = overlay.hashes

    def begin(self, writer: PageWriter, written: Pages) -> tuple[Pages, Pages]:
        """Start a capture. Returns the written pages that are in use, and the pages that it has made zeros."""
        self._unsaved = []
        if not self._memory.free:
            return written, written[:0]
        free, zeroed = self._memory.free.leave_out(writer, written)
        self._unsaved.append((zeroed, _UNKNOWN))
        return written[~free[written // BLOCK]], zeroed

    def store_changed(self, writer: PageWriter, pages: Pages, content: Content) -> None:
        new = hashes_of(content)
        old = self._saved[pages]
        if (first_time := old == _AS_IN_THE_FILE).any():
            old[first_time] = self._of_file(pages[first_time].tolist())
        self._unsaved.append((pages, new))
        changed = old != new
        _store(writer, *((pages, content) if changed.all() else (pages[changed], content[changed])))

    def store_all(self, writer: PageWriter, pages: Pages, content: Content) -> None:
        self._unsaved.append((pages, _UNKNOWN))
        _store(writer, pages, content)

    def settle(self) -> None:
        for pages, hashes in self._unsaved:
            self._saved[pages] = hashes
        self._unsaved = []
        if self._memory.free:
            self._memory.free.settle()

    def _of_file(self, pages: list[int]) -> Hashes:
        with self._memory.file.open("rb", buffering=0) as file:
            if _next_data(file.fileno(), pages[0] * PAGE) > pages[-1] * PAGE:
                return np.frombuffer(_ZEROS * len(pages), "V16")
            hashes = (digest(os.pread(file.fileno(), PAGE, page * PAGE)) for page in pages)
            return np.frombuffer(b"".join(hashes), "V16")


def _next_data(fd: int, start: int) -> int:
    try:
        return os.lseek(fd, start, os.SEEK_DATA)
    except OSError as error:
        return 1 << 63 if error.errno == errno.ENXIO else start


def _store(writer: PageWriter, pages: Pages, content: Content) -> None:
    """A page of zeros takes no room."""
    zeros = (content[:, 0] | content[:, -1]) == 0
    if zeros.any():
        zeros[zeros] = ~content[zeros].any(axis=1)
    if zeros.any():
        writer.add_scattered(pages[zeros], None)
        pages, content = pages[~zeros], content[~zeros]
    if len(pages):
        writer.add_scattered(pages, content.data.cast("B"))
