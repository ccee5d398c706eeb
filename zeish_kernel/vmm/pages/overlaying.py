"""Lays a snapshot's own pages over the memory file that a VMM has mapped, before anything has read them."""

from __future__ import annotations

import mmap
import os

from zeish_kernel.store.overlay import Overlay
from zeish_kernel.store.pages import PAGE
from zeish_kernel.vmm.pages.mapping import Mapping
from zeish_kernel.vmm.pages.tracee import CLOSE, MMAP, OPENAT, Tracee

_AT_FDCWD = -100
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_FLAGS = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE


def apply(tracee: Tracee, mapping: Mapping, overlay: Overlay) -> None:
    """Each layer must be in the folder of the memory file, under its own name."""
    for file in {stretch.file for stretch in overlay.stretches}:
        path = os.fsencode(f"{mapping.file.parent.name}/{file}")
        fd = tracee.call(OPENAT, _AT_FDCWD, path, os.O_RDONLY | os.O_CLOEXEC) if file else -1
        for stretch in overlay.stretches:
            start = stretch.page * PAGE
            for span in mapping.within(start, start + stretch.pages * PAGE) if stretch.file == file else ():
                flags, offset = (
                    (_FLAGS, stretch.offset + span.offset - start) if file else (_FLAGS | mmap.MAP_ANON, 0)
                )
                tracee.call(
                    MMAP, span.address, span.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset
                )
        if file:
            tracee.call(CLOSE, fd)
    mapping.write(overlay.scattered, overlay.take_content())
