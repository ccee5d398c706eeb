"""Compares a replay with the first time that its cells ran."""

from __future__ import annotations

import contextlib
import re

from zeish_kernel.errors import ZeishError
from zeish_kernel.inspection.inventories import Inventories
from zeish_kernel.inspection.inventory import Inventory
from zeish_kernel.kernel.moves import Rewound
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.steps import Step
from zeish_kernel.workspace.reports import some


async def check(session: Session, went: Rewound) -> str:
    """Clears the mark of each cell that did the same. Returns a sentence on the others, if any."""
    doubts = {step.id: "its variables couldn't be compared" for step in went.replayed}
    await session.timeline.settle()
    if all(snapshots := (str(went.route.place.snapshot), went.reached, went.left)):
        with contextlib.suppress(ZeishError):
            doubts = _doubts(went, *await Inventories(session.runtime, session.workspace).of(*snapshots))
    for first, again in zip(went.route.replay, went.replayed, strict=True):
        if (first.output, first.outcome) != (again.output, again.outcome):
            doubts[again.id] = "its output"
        elif first.differs:  # the page still shows the run before that one
            doubts.setdefault(again.id, "an earlier replay")
        again.differs = again.id in doubts
    session.timeline.record()
    listed = [f"[{step.count}] ({doubts[step.id]})" for step in went.replayed if step.differs]
    return f"May differ from the first time: {', '.join(listed)}." if listed else ""


def _words(step: Step) -> set[str]:
    return set(re.findall(r"\w+", step.code))


def _doubts(went: Rewound, base: Inventory, reached: Inventory, left: Inventory) -> dict[str, str]:
    """The state that the undo left is all that remains of the first time. What was changed since can't be compared."""
    undone = {word for step in went.undone or () for word in _words(step)}
    names = {step.id: _words(step) for step in went.replayed}
    doubted: dict[str, set[str]] = {}
    for name in reached.variables.keys() | left.variables.keys():
        before, now, first = (inventory.variables.get(name) for inventory in (base, reached, left))
        if now == first and (now == before or (now and now.whole)):
            continue
        users = [step for step, words in names.items() if name in words]
        if users or now != before or name not in undone:
            for step in users or names:
                doubted.setdefault(step, set()).add(name)
    if reached.more or left.more:
        return dict.fromkeys(names, "too many variables to compare")
    return {step: some(found) for step, found in doubted.items()}
