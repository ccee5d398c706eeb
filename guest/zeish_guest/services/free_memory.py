"""Tells the host where Linux records which pages are free, so that it can read that while the guest is paused.

The facts come from VMCOREINFO, which Linux publishes for the tools that leave free pages out of a crash dump.
"""

from __future__ import annotations

import functools
import os
import re
import struct
from typing import Any

from zeish_guest.sandboxd.calls import Call, service

_SECTION = 128 << 20
_RECORDS = 2 << 20
"""A section's `struct page`s, which fill one huge page."""
_HIGH = 4 << 30
_PT_LOAD, _PT_NOTE = 1, 4
_PRESENT, _HUGE, _FRAME = 1, 0x80, 0x000F_FFFF_FFFF_F000


class _Core:
    """Linux's own memory."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        table, size, count = struct.unpack("<32xQ14xHH", os.pread(fd, 58, 0))
        parts = [struct.unpack("<I4x4Q", os.pread(fd, 40, table + n * size)) for n in range(count)]
        self._loaded = [part[1:] for part in parts if part[0] == _PT_LOAD]
        notes = b"".join(os.pread(fd, part[4], part[1]) for part in parts if part[0] == _PT_NOTE)
        self.facts = dict(re.findall(r"^([A-Z]+\(\S+\))=(\S+)$", notes.decode("latin-1"), re.MULTILINE))

    def word(self, address: int, *, physical: bool = False) -> int:
        for offset, virtual, real, size in self._loaded:
            if 0 <= (into := address - (real if physical else virtual)) < size:
                return int.from_bytes(os.pread(self._fd, 8, offset + into), "little")
        raise LookupError(hex(address))

    def huge_page(self, address: int) -> int:
        """Where in physical memory the huge page at this address is, or 0."""
        shift = 48 if int(self.facts["NUMBER(pgtable_l5_enabled)"]) else 39
        entry = self.word(int(self.facts["SYMBOL(init_top_pgt)"], 16) + 8 * (address >> shift & 511))
        while shift > 21 and entry & (_PRESENT | _HUGE) == _PRESENT:
            shift -= 9
            entry = self.word((entry & _FRAME) + 8 * (address >> shift & 511), physical=True)
        return entry & _FRAME & -_RECORDS if shift == 21 and ~entry & (_PRESENT | _HUGE) == 0 else 0


def _low_memory(size: int) -> int:
    """How much lies below the devices' addresses. The rest follows from 4 GiB, with no gap in the VMM's file."""
    with open("/proc/iomem") as iomem:
        ranges = re.findall(r"^(\w+)-(\w+) : System RAM$", iomem.read(), re.MULTILINE)
    high = [(int(start, 16), int(last, 16) + 1) for start, last in ranges if int(start, 16) >= _HIGH]
    if not high:
        return size
    if len(high) > 1 or high[0][0] != _HIGH or (low := size - (high[0][1] - _HIGH)) % _SECTION:
        raise LookupError("memory isn't in two pieces")
    return low


@functools.cache
def _describe(size: int) -> dict[str, Any]:
    with open("/proc/kcore", "rb", buffering=0) as file:
        core, low = _Core(file.fileno()), _low_memory(size)
        facts = core.facts
        if int(facts["SIZE(page)"]) * _SECTION != _RECORDS << 12:
            raise LookupError("`struct page` has another size")
        section = core.word(int(facts["SYMBOL(mem_section)"], 16))
        first = core.word(section + int(facts["OFFSET(mem_section.section_mem_map)"])) & -_RECORDS
        starts = (at if at < low else at - low + _HIGH for at in range(0, size, _SECTION))
        places = [core.huge_page(first + start // _SECTION * _RECORDS) for start in starts]
    return {
        "sections": [at if at < _HIGH else at - _HIGH + low for at in places],
        "kind_at": int(facts["OFFSET(page._mapcount)"]),
        "order_at": int(facts["OFFSET(page.private)"]),
        "free_kind": int(facts["NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)"]) & 0xFFFF_FFFF,
    }


@service("memory.page_records")
def page_records(call: Call) -> dict[str, Any]:
    """`sections` has, for each 128 MiB of the memory file, the offset in that file of its records, or 0."""
    return _describe(call.args["size"])
