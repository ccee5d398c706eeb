"""What a snapshot's memory has beyond an ancestor's flat file, so that it needs no such file of its own.

A VMM maps each long stretch straight from its layer. The scattered rest is copied into the VMM.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zeish_kernel.store.chain import Chain, Run
from zeish_kernel.store.pages import PAGE, Content, Hashes, hashes_of, zeros_apart

if TYPE_CHECKING:
    from zeish_kernel.store.layer import Numbers

_LONG = 64
"""From so many pages, one more mapping costs less time than a copy."""
_MAX_STRETCHES = 4096
_MAX_COPIED = 128 << 20


class Stretch(NamedTuple):
    page: int
    pages: int
    file: str
    """A layer's name, or nothing for zeros."""
    offset: int


class Overlay:
    def __init__(self, stretches: list[Stretch], scattered: Numbers, content: Content) -> None:
        self.stretches = stretches
        self.scattered = scattered
        self.hashes: Hashes = hashes_of(content)
        """Of the scattered pages."""
        self._content = content

    def take_content(self) -> Content:
        """A row for each scattered page. Only the first call has them."""
        content, self._content = self._content, self._content[:0].copy()
        return content

    def pages(self) -> Numbers:
        """Those that may hold anything but zeros."""
        mapped = (np.arange(one.page, one.page + one.pages) for one in self.stretches if one.file)
        return np.concatenate([self.scattered, *mapped])


def _divide(chain: Chain) -> tuple[list[Run], list[Run]] | None:
    """The runs to map and those to copy, unless a flat file would be better."""
    if any(index.frames is not None for index in chain.indexes):
        return None
    long: list[Run] = []
    short: list[Run] = []
    for run in chain.runs(bounded=False):
        (long if run.length >= _LONG else short).append(run)
    fits = len(long) <= _MAX_STRETCHES and sum(run.length for run in short) * PAGE <= _MAX_COPIED
    return (long, short) if fits else None


def fits(chain: Chain) -> bool:
    return _divide(chain) is not None


def read(chain: Chain) -> Overlay | None:
    """Of the layers above a flat file's. None unless it `fits`."""
    if not (divided := _divide(chain)):
        return None
    long, short = divided
    size = sum(run.length for run in short) * PAGE
    rest = memoryview(zeros_apart(size))[:size]
    content = np.frombuffer(rest, np.uint64).reshape(-1, PAGE // 8)
    for run in short:
        chain.read_into(run, rest[: run.length * PAGE])
        rest = rest[run.length * PAGE :]
    scattered = [page for run in short for page in range(run.block, run.block + run.length)]
    stretches = [
        Stretch(run.block, run.length, chain.paths[run.layer].name * bool(run.offset), run.offset)
        for run in long
    ]
    return Overlay(stretches, np.array(scattered, np.int64), content)
