"""What the user is told about a transfer."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from zeish_kernel.base.sizes import format_size
from zeish_kernel.workspace.rules import shown

Say = Callable[[str], None]


def count(files: int) -> str:
    return "1 file" if files == 1 else f"{files:,} files"


def some(names: Collection[str]) -> str:
    first = ", ".join(shown(name) for name in sorted(names)[:5])
    return first if len(names) <= 5 else f"{first} and {len(names) - 5:,} more"


def by_reason(say: Say, what: str, reasons: Mapping[str, str]) -> None:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    for reason in list(names)[:10]:
        say(f"{what}: {some(names[reason])} ({shown(reason)}).")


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
