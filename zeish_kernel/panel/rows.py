"""The timeline as the panel lists it: the steps, and the snapshots that are no step's. Free of I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.steps import Step
from zeish_kernel.magics.views import markup
from zeish_kernel.store.names import Entry


@dataclass
class Row:
    step: Step
    parent: str | None
    entries: list[Entry] = field(default_factory=list)
    """Its snapshots in this scope, the one to use first. At most that one has names."""
    snapshot: str | None = None
    """The one to use. It may be a template, which is in no scope."""

    @property
    def names(self) -> list[str]:
        return self.entries[0].names if self.entries else []

    def summary(self) -> Json:
        step = self.step
        return {
            "id": step.id,
            "parent": self.parent,
            "kind": step.kind,
            "count": step.count,
            "label": markup.code_line(step.code, 100),
            "cell": step.cell,
            "repeats": step.repeats,
            "differs": step.differs,
            "passed": step.passed,
            "branch": step.branch,
            "outcome": step.outcome,
            "began": step.began,
            "moved": step.moved,
            "asked": step.asked,
            "ended": step.ended,
            "left_off": step.left_off,
            "saved": self.snapshot or "",
            "removable": bool(self.entries),
            "bytes": sum(entry.bytes for entry in self.entries),
            "names": self.names,
        }


def _of_step(step: Step, unclaimed: dict[str, Entry], kept: set[str]) -> Row:
    """The machine may have changed between two of a step's snapshots, so each name but the first gets its own row."""
    own = [unclaimed[snapshot] for snapshot in step.snapshots if snapshot in unclaimed]
    entries = [entry for entry in own if entry.names][:1] + [entry for entry in own[::-1] if not entry.names]
    for entry in entries:
        del unclaimed[entry.node.id]
    other = next((snapshot for snapshot in step.snapshots if snapshot in kept), None)
    return Row(step, step.parent, entries, entries[0].node.id if entries else other)


def _of_snapshot(entry: Entry) -> Row:
    node, moment = entry.node, entry.node.manifest.moment
    step = Step(
        "snapshot", None, moment.count, moment.code, began=node.created, snapshots=[node.id], id=node.id
    )
    return Row(step, None, [entry], node.id)


def build(
    history: History, entries: list[Entry], kept: set[str], others: Sequence[Step] = ()
) -> tuple[dict[str, Row], str]:
    """By id, each after its parent. And the id of the one where the machine is. `others` are its clones' steps."""
    unclaimed = {entry.node.id: entry for entry in entries}
    rows = [
        _of_step(step, unclaimed, kept)
        for step in (*history.steps, *(one for one in others if not history.steps.get(one.id)))
    ]
    rows += map(_of_snapshot, unclaimed.values())
    holding = {entry.node.id: row.step.id for row in rows for entry in row.entries}
    ordered: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: row.step.began):
        if not row.parent and row.entries:
            twin = history.steps.with_snapshot(row.entries[0].node.id)
            row.parent = (
                twin.id if twin and twin is not row.step else holding.get(row.entries[0].parent or "")
            )
        if row.parent not in ordered:
            row.parent = None
        ordered[row.step.id] = row
    return ordered, holding.get(history.current or "", history.here.step)
