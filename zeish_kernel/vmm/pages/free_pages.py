"""The pages that a guest's Linux has free, read from its own records while it is stopped.

What a free page holds doesn't matter, so a snapshot needn't store it and the host needn't keep it. A guest that
lies here spoils only its own memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from zeish_kernel.base.fields import Answer
from zeish_kernel.errors import GuestError
from zeish_kernel.store.layer import data_extents
from zeish_kernel.store.pages import PAGE, PageWriter
from zeish_kernel.vmm.pages.mapping import Mapping, Mask, Pages

_ORDER, _MAX_ORDER = 6, 10
BLOCK = 1 << _ORDER
"""Only so many neighbouring free pages count, so that one record in 64 is read."""
_GROUP = 1 << _MAX_ORDER - _ORDER
"""The blocks in Linux's largest free piece."""
_RECORD = 64
_SECTION = (128 << 20) // PAGE


@dataclass(frozen=True)
class PageRecords:
    """As `zeish_guest/services/free_memory.py` describes them."""

    sections: list[int]
    kind_at: int
    order_at: int
    free_kind: int

    @classmethod
    def checked(cls, data: dict[str, Any], size: int) -> PageRecords:
        fields, starts = Answer(data), range(0, size - _SECTION * _RECORD + 1, PAGE)
        sections = fields.each("sections", int)
        if len(sections) != -(-size // PAGE // _SECTION) or not all(at in starts for at in sections):
            raise GuestError("The guest's account of its memory makes no sense.")
        return cls(
            sections,
            fields.number("kind_at", range(0, _RECORD, 4)),
            fields.number("order_at", range(0, _RECORD, 8)),
            fields.number("free_kind", range(1 << 32)),
        )


def pages_of(blocks: Mask) -> Pages:
    return (np.flatnonzero(blocks)[:, None] * BLOCK + np.arange(BLOCK)).ravel()


def ranges_of(blocks: Mask) -> list[list[int]]:
    """The start and end, in bytes, of each run."""
    edges = np.flatnonzero(np.diff(blocks, prepend=False, append=False))
    return list((edges.reshape(-1, 2) * BLOCK * PAGE).tolist())


class FreePages:
    """Its masks have an entry for each block."""

    def __init__(self, mapping: Mapping, records: PageRecords, overlaid: Pages | None) -> None:
        """`overlaid` are the pages whose content at the start wasn't the memory file's."""
        self._mapping = mapping
        self._records = records
        self._overlaid = self.blocks_with(np.empty(0, np.int64) if overlaid is None else overlaid)
        self._next_stored: Mask | None = None
        self._dropped = np.zeros_like(self._overlaid)

    def blocks_with(self, pages: Pages) -> Mask:
        blocks = np.zeros(-(-self._mapping.size // PAGE // (BLOCK * _GROUP)) * _GROUP, bool)
        blocks[pages // BLOCK] = True
        return blocks

    def among(self, wanted: Mask) -> Mask:
        """The free ones. Unless the VMM is stopped, that is only a guess."""
        records = self._records
        groups = np.flatnonzero(wanted.reshape(-1, _GROUP).any(axis=1))
        firsts = (groups[:, None] * _GROUP + np.arange(_GROUP)).ravel() * BLOCK
        starts = np.array(records.sections, np.int64)[firsts // _SECTION]
        firsts, starts = firsts[starts > 0], starts[starts > 0]
        rows = self._mapping.gather(starts + firsts % _SECTION * _RECORD, _RECORD)
        is_head = rows.view("<u4")[:, records.kind_at // 4] == records.free_kind
        orders = rows.view("<u8")[:, records.order_at // 8]
        free = np.zeros_like(wanted)
        for order in range(_ORDER, _MAX_ORDER + 1):
            heads = firsts[is_head & (orders == order) & (firsts % (1 << order) == 0)]
            free.reshape(-1, 1 << order - _ORDER)[heads >> order] = True
        return free & wanted

    def bytes_in_use(self, pages: Pages) -> int:
        return int(np.count_nonzero(~self.among(self.blocks_with(pages))[pages // BLOCK])) * PAGE

    @cached_property
    def _stored(self) -> Mask:
        """Where the last snapshot may hold anything but zeros."""
        stored = self._overlaid.copy()
        with self._mapping.file.open("rb", buffering=0) as file:
            for start, end in data_extents(file.fileno()):
                stored[start // (BLOCK * PAGE) : -(-end // (BLOCK * PAGE))] = True
        return stored

    def leave_out(self, writer: PageWriter, changed: Pages) -> tuple[Mask, Pages]:
        """The blocks that this capture must not store, and the pages of those that it stores as zeros.

        The zeros hide what earlier snapshots hold there, so that its room is freed when they go.
        """
        used = self._stored | self.blocks_with(changed)
        free = self.among(used)
        writer.add_scattered(zeroed := pages_of(free & self._stored), None)
        self._next_stored = used & ~free
        return free, zeroed

    def note_dropped(self, start: int, end: int) -> None:
        self._dropped[start // (BLOCK * PAGE) : end // (BLOCK * PAGE)] = True

    @property
    def dropped(self) -> int:
        """How many bytes the VMM has given back since the last settled capture."""
        return int(np.count_nonzero(self._dropped)) * BLOCK * PAGE

    def settle(self) -> None:
        self._dropped[:] = False
        if self._next_stored is not None:
            self._stored, self._next_stored = self._next_stored, None
