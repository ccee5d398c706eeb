"""Tells the pages that have changed from those that were only written, as half are in a Python guest."""

import errno
import os

import numpy as np
from xxhash import xxh3_128_digest as digest

from zeish_kernel.store.pages import PAGE, PageWriter
from zeish_kernel.vmm.pages.mapping import Content, Mapping, Pages

_Hashes = np.ndarray[tuple[int], np.dtype[np.void]]
_AS_IN_THE_FILE, _UNKNOWN = np.void(bytes(16)), np.void(b"?" * 16)
_ZEROS = digest(bytes(PAGE))


class PageHashes:
    """What each page held at the last settled capture. Several threads may store at once."""

    def __init__(self, mapping: Mapping) -> None:
        self._file = mapping.file
        self._saved = np.zeros(mapping.size // PAGE, "V16")
        self._unsaved: list[tuple[Pages, _Hashes | np.void]] = []

    def begin(self) -> None:
        self._unsaved = []

    def store_changed(self, writer: PageWriter, pages: Pages, content: Content) -> None:
        new = np.frombuffer(b"".join(digest(page.data) for page in content), "V16")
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

    def _of_file(self, pages: list[int]) -> _Hashes:
        with self._file.open("rb", buffering=0) as file:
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
