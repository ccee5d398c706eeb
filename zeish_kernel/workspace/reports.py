"""What the user is told about a transfer."""

from __future__ import annotations

import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from zeish_kernel.base.sizes import format_size
from zeish_kernel.workspace.parties import Say
from zeish_kernel.workspace.rules import shown


def count(files: int) -> str:
    return "1 file" if files == 1 else f"{files:,} files"


def some(names: Collection[str], rename: Callable[[str], str] = str) -> str:
    first = ", ".join(shown(rename(name)) for name in heapq.nsmallest(5, names))
    return first if len(names) <= 5 else f"{first} and {len(names) - 5:,} more"


def by_reason(reasons: Mapping[str, str]) -> list[tuple[str, list[str]]]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return list(names.items())[:12]


class Meter:
    """Says how far a transfer is, once it has taken more than a moment, and then ever more rarely."""

    def __init__(self, say: Say, what: str, total: int, unit: Callable[[int], str] = format_size) -> None:
        self._say, self._what, self._total, self._unit = say, what, total, unit
        self._done, self._pause = 0, 1.5
        self._due = time.monotonic() + self._pause

    def add(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() >= self._due and self._done < self._total:
            self._say(f"{self._what}: {100 * self._done // self._total}% of {self._unit(self._total)}")
            self._pause = min(self._pause * 1.5, 30)
            self._due = time.monotonic() + self._pause
