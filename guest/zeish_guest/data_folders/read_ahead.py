"""Reads of one open file. They bypass the page cache, which would end up in snapshots, so this reads ahead itself."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from zeish_guest.data_folders.questions import questions

LARGEST = 1 << 20
"""Of one read."""
_AHEAD = 2
_MOST_READING_AHEAD = 4

Done = Callable[[int, list[memoryview]], None]
"""Takes an errno or 0, and the bytes."""

_lock = threading.RLock()
_reading_ahead: deque[Reader] = deque()


class _Block:
    def __init__(self, path: str, start: int, size: int) -> None:
        self.start, self.end = start, start + size
        self.data: memoryview | None = None
        self.error = 0
        self.waiting: list[Callable[[], None]] = []
        questions.ask(self._arrived, op="read", path=path, offset=start, size=size)

    def _arrived(self, answer: dict[str, Any], data: memoryview) -> None:
        self.error, self.data = answer.get("errno", 0), data
        with _lock:
            waiting, self.waiting = self.waiting, []
        for resume in waiting:
            resume()

    @property
    def is_short(self) -> bool:
        return self.data is not None and len(self.data) < self.end - self.start


def _deliver(blocks: list[_Block], start: int, end: int, done: Done) -> None:
    pieces = []
    for block in blocks:
        with _lock:
            if block.data is None:
                return block.waiting.append(functools.partial(_deliver, blocks, start, end, done))
        if block.error:
            return done(block.error, [])
        pieces.append(block.data[max(0, start - block.start) : end - block.start])
        if block.is_short:
            break
    done(0, pieces)


class Reader:
    def __init__(self, path: str) -> None:
        self._path = path
        self._blocks: list[_Block] = []
        """One after the other, from where the next read in order begins."""
        self._next = -1
        self._in_order = 0
        """How many bytes have been read without a jump, which is about as many as are fetched ahead."""

    def read(self, start: int, size: int, done: Done) -> None:
        end = start + size
        blocks = list(self._blocks)
        if start != self._next:  # also after a read that met the file's end, which may since have grown
            blocks, self._in_order = [], 0
        if (reached := blocks[-1].end if blocks else start) < end:
            blocks.append(_Block(self._path, reached, end - reached))
        needed = [block for block in blocks if block.start < end]
        step = min(self._in_order, LARGEST)
        while step and len(blocks) < len(needed) + _AHEAD and not blocks[-1].is_short:
            blocks.append(_Block(self._path, blocks[-1].end, step))
        self._next, self._in_order = end, self._in_order + size
        self._keep([block for block in blocks if block.end > end])
        _deliver(needed, start, end, done)

    def _keep(self, blocks: list[_Block]) -> None:
        with _lock:
            self._blocks = blocks
            if self in _reading_ahead:
                _reading_ahead.remove(self)
            if blocks:
                _reading_ahead.append(self)
            if len(_reading_ahead) > _MOST_READING_AHEAD:
                _reading_ahead.popleft()._blocks = []

    def close(self) -> None:
        self._keep([])
