"""The tree of all that has happened to a session's machine, with the branches that were undone. Free of I/O."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

MOST_STEPS = 2000
LONGEST_CODE = 1 << 16
_MOST_SNAPSHOTS = _MOST_PASSED = 20
_HANDED_OVER, _CODE_HANDED_OVER = 100, 500

Outcome = Literal["running", "ok", "error", "stopped"]


@dataclass
class Step:
    """A change to the machine. It also stands for the state that it led to."""

    kind: Literal["start", "cell", "restart", "clone", "snapshot"]
    """A `snapshot` is a state that no step here led to, such as an earlier kernel's. A `clone` is what one has done
    that no cell here would repeat."""
    parent: str | None = None
    count: int = 0
    """The N of the cell's `In [N]`."""
    code: str = ""
    cell: str = ""
    """The frontend's id for the cell."""
    replayable: bool = False
    """Running `code` repeats it."""
    repeats: str = ""
    """For a cell that a replay ran, the step in which the user did."""
    differs: bool = False
    """A replay ran it, and it isn't known to have done the same as the first time."""
    outcome: Outcome = "ok"
    moved: bool = False
    """It ended by going to another state, so its own is left behind though nothing has undone it."""
    output: int | None = None
    """A checksum of what the cell showed."""
    before: str | None = None
    """The snapshot of the moment before it."""
    began: float = field(default_factory=time.time)
    asked: float = 0
    """When its client sent it, by that one's clock."""
    ended: float = 0
    left_off: float = 0
    """When a kernel ended in its state."""
    key: str = ""
    """What the cache knows it by, if it does."""
    snapshots: list[str] = field(default_factory=list)
    """Those that were taken of its state, oldest first. The store may have dropped any of them."""
    passed: list[tuple[str, int]] = field(default_factory=list)
    """The id and the count of each cell that ran in its state, and was no step."""
    branch: str = ""
    """If a clone of the notebook took it in another process, the name of its work."""
    id: str = field(default_factory=lambda: os.urandom(6).hex())

    @property
    def is_start(self) -> bool:
        """Of a Python."""
        return self.kind in ("start", "restart")

    def add_snapshot(self, snapshot: str) -> None:
        self.snapshots = [
            *(old for old in self.snapshots[1 - _MOST_SNAPSHOTS :] if old != snapshot),
            snapshot,
        ]

    def add_passed(self, cell: str, count: int) -> None:
        self.passed = [*self.passed[1 - _MOST_PASSED :], (cell, count)]


class Steps:
    """By id, oldest first. Past `MOST_STEPS` the oldest are forgotten, so any id may be unknown."""

    def __init__(self) -> None:
        self._by_id: dict[str, Step] = {}

    def __iter__(self) -> Iterator[Step]:
        return iter(self._by_id.values())

    def get(self, step: str | None) -> Step | None:
        return self._by_id.get(step or "")

    def add(self, step: Step) -> Step:
        self._by_id[step.id] = step
        if len(self._by_id) > MOST_STEPS:
            del self._by_id[next(iter(self._by_id))]
        return step

    def put_first(self, earlier: Steps) -> None:
        """Take in those of an earlier kernel. One that is here already stays as it is."""
        self._by_id = dict([*(earlier._by_id | self._by_id).items()][-MOST_STEPS:])

    def branch(self, newest: str | None) -> Iterator[Step]:
        """A step, and then each that it rests on."""
        while step := self.get(newest):
            yield step
            newest = step.parent

    def between(self, older: str, newer: str) -> list[Step] | None:
        """Those that lead from one to the other, newest first. None if `newer` doesn't rest on `older`."""
        found: list[Step] = []
        for step in self.branch(newer):
            if step.id == older:
                return found
            found.append(step)
        return None

    def following(self, older: str, newest: str) -> Step | None:
        """The next on a branch."""
        return next((step for step in self.branch(newest) if step.parent == older), None)

    def numbered(self, count: int, newest: str) -> Step | None:
        """The latest cell `In [count]` on a branch. For one that was no step, it is the next that was."""
        later = None
        for step in self.branch(newest):
            if step.kind == "cell" and step.count == count:
                return step
            if step.kind == "cell" and step.count > count:
                later = step
            elif later and (step.is_start or 0 < step.count < count):
                return later
            elif step.kind == "start":  # what lies before it is another kernel's
                break
        return None

    def with_snapshot(self, snapshot: str) -> Step | None:
        """The newest, since every kernel's start has the template."""
        return next((step for step in reversed(self._by_id.values()) if snapshot in step.snapshots), None)

    def handed_over(self) -> list[dict[str, Any]]:
        """The newest, for a session that takes over. They are written at each cell, so they are kept short."""
        rows = [vars(step) for step in islice(reversed(self._by_id.values()), _HANDED_OVER)]
        return [
            {**row, "code": row["code"][:_CODE_HANDED_OVER], "replayable": False}
            if len(row["code"]) > _CODE_HANDED_OVER
            else row
            for row in reversed(rows)
        ]

    def take_over(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            if (step := self.add(Step(**row))).outcome == "running":
                step.outcome, step.replayable = "stopped", False
