"""What a kernel keeps of its running cell in shared memory, for sandboxd to read if the kernel dies.

ipykernel holds printed text for a moment before it sends it, so a crash would lose just the lines that led up
to it. The record also tells a cell that killed its kernel from one that reached a kernel which was dying.
"""

from __future__ import annotations

import mmap
import struct
from typing import Any

STREAMS = ("stdout", "stderr")
_ID = struct.Struct("256p")
_COUNTS = struct.Struct("QQ")  # characters written in this cell, and bytes kept of their end
_KEPT = 128 << 10
_AT = {name: _ID.size + n * (_COUNTS.size + _KEPT) for n, name in enumerate(STREAMS)}
_SIZE = _ID.size + len(STREAMS) * (_COUNTS.size + _KEPT)


class Writer:
    """The kernel's end."""

    def __init__(self, path: str) -> None:
        with open(path, "w+b") as file:
            file.truncate(_SIZE)
            self._memory = mmap.mmap(file.fileno(), _SIZE)
        self.request = ""

    def begin(self, request: str) -> None:
        self.request = request
        for at in _AT.values():
            _COUNTS.pack_into(self._memory, at, 0, 0)
        _ID.pack_into(self._memory, 0, request.encode())

    def add(self, stream: str, text: str) -> None:
        memory, at = self._memory, _AT[stream]
        start, (written, kept) = at + _COUNTS.size, _COUNTS.unpack_from(memory, at)
        data = text[-_KEPT // 8 :].encode(errors="replace")
        if len(text) > _KEPT // 8:
            kept = 0
        elif kept + len(data) > _KEPT:
            memory.move(start, start + kept - _KEPT // 2, _KEPT // 2)
            kept = _KEPT // 2
        memory[start + kept : start + kept + len(data)] = data
        _COUNTS.pack_into(memory, at, written + len(text), kept + len(data))


def read(path: str) -> dict[str, Any]:
    """The cell's `request`, and for each stream how much it wrote and the end of that. Empty with no record."""
    try:
        with open(path, "rb") as file:
            record = file.read(_SIZE).ljust(_SIZE, b"\0")
    except OSError:
        return {}
    found: dict[str, Any] = {"request": _ID.unpack_from(record)[0].decode(errors="replace")}
    for stream, at in _AT.items():
        written, kept = _COUNTS.unpack_from(record, at)
        end = record[at + _COUNTS.size :][: min(kept, _KEPT)].decode(errors="ignore")
        found[stream] = {"written": written, "end": end}
    return found
