"""The steps that %undo walks back through, free of I/O. A state is a snapshot's id, or None if it has none."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from zeish_kernel.errors import SnapshotNotFound

_MAX_STEPS = 1000
_MAGIC = re.compile(r"\s*%(snapshots?|restore|undo|redo|autosnapshot|vm|forward)(\s.*)?")


def _lines(code: str) -> list[str]:
    return [line.rstrip() for line in code.splitlines() if line.strip() and not line.lstrip().startswith("#")]


def counts(code: str) -> bool:
    """Whether a cell is a step. One of only snapshot magics isn't."""
    return not all(map(_MAGIC.fullmatch, _lines(code)))


def lone_magic(code: str) -> list[str]:
    """The words of a cell that is one snapshot magic and nothing else."""
    lines = _lines(code)
    return lines[0].split() if len(lines) == 1 and _MAGIC.fullmatch(lines[0]) else []


def rescue_request(code: str) -> dict[str, object] | None:
    """What the guest would ask of the host for a cell that only moves in time, and so needs no Python."""
    match lone_magic(code):
        case ["%undo"] | ["%redo"] | ["%snapshots"] as words:
            return {"op": words[0][1:]}
        case ["%undo", steps] if re.fullmatch(r"[1-9][0-9]{0,5}", steps):
            return {"op": "undo", "steps": int(steps)}
        case ["%restore", name] if re.fullmatch(r"[\w.~-]+", name):
            return {"op": "restore", "name": name}
        case ["%vm", "reset"]:
            return {"op": "reset"}
    return None


def ends_with_snapshot(code: str) -> bool:
    return any(line.split()[0] == "%snapshot" and not line[0].isspace() for line in _lines(code)[-1:])


@dataclass
class History:
    past: list[str | None] = field(default_factory=list)
    """The state before each step, oldest first."""
    future: list[tuple[str | None, list[str | None]]] = field(default_factory=list)
    """For each %undo, the state that it left and those that it jumped over."""
    current: str | None = None

    def step(self, before: str | None) -> None:
        self.past = [*self.past[1 - _MAX_STEPS :], before]
        self.future.clear()

    def after_step(self, before: str | None) -> History:
        """A copy with one more step."""
        copy = History(self.past, [], self.current)
        copy.step(before)
        return copy

    def undo_target(self, steps: int, exists: Callable[[str], bool]) -> str:
        usable = [n for n, state in enumerate(reversed(self.past), 1) if state and exists(state)]
        if steps in usable:
            return str(self.past[-steps])
        if not self.past:
            raise SnapshotNotFound("There is nothing to undo", "`%restore NAME` goes to any snapshot")
        what = "the last cell" if steps == 1 else f"the last {steps} cells"
        cause = f"There is no snapshot from just before {what}"
        if steps > len(self.past):
            cause = f"There are only {len(self.past)} steps to undo"
        if not usable:
            raise SnapshotNotFound(
                f"{cause}, and none earlier", "`%autosnapshot every` takes one after each cell"
            )
        nearest = min(usable, key=lambda n: (n < steps, abs(n - steps)))
        raise SnapshotNotFound(cause, f"`%undo {nearest}` has one")

    def undone(self, steps: int, left: str | None) -> None:
        self.current, *skipped = self.past[-steps:]
        del self.past[-steps:]
        self.future.append((left, skipped))

    def redo_target(self, exists: Callable[[str], bool]) -> str:
        if not self.future:
            raise SnapshotNotFound(
                "There is nothing to redo", "it follows an %undo, and `%snapshots` lists the rest"
            )
        state = self.future[-1][0]
        if not state or not exists(state):
            raise SnapshotNotFound(
                "The state that %undo left is no longer kept", "`%snapshots` lists those that are"
            )
        return state

    def redone(self, left: str | None) -> None:
        self.current, skipped = self.future.pop()
        self.past += [left, *skipped]

    def dumps(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def loads(cls, text: str) -> History:
        return cls(**json.loads(text))
