"""The line of states that %undo and %redo walk along, and the ways back. Free of I/O."""

from __future__ import annotations

import json
import os
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.kernel.steps import Step, Steps
from zeish_kernel.store.records import Node

_MOST_PLACES = 1000
_MOST_UNDOS = 100
_MOST_STARTS = 3
_FORMAT = 3


class Place(NamedTuple):
    """One stay in a state."""

    step: str
    snapshot: str | None = None
    """The last one of that stay."""


class Undone(NamedTuple):
    target: str
    """The step that an %undo went to."""
    places: list[Place]
    """Those that it jumped over, and last the one that it left."""


class Line(NamedTuple):
    past: list[Place]
    here: Place
    future: list[Undone]


@dataclass
class Route:
    """A way back: a snapshot, and then perhaps cells to run again."""

    place: Place
    stay: Place | None
    """Its very entry in `past`. With None it is on this branch, but was never passed through."""
    replay: list[Step] = field(default_factory=list)
    stale: bool = False
    """The moment's own snapshot is gone. This one is of the same step, but threads may have run between the two."""


class History:
    """Where a method takes `kept`, that holds the ids of the snapshots that still exist."""

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        self.steps = Steps()
        self.here = Place(self.steps.add(Step("start")).id)
        self.past: list[Place] = []
        """The place before each step, oldest first."""
        self.future: list[Undone] = []
        self.starts: list[str] = []
        """The snapshots from before the last few times that many cells were run at once."""

    @property
    def current(self) -> str | None:
        """The snapshot of the present state, if it has one."""
        return self.here.snapshot

    @property
    def step_here(self) -> Step | None:
        return self.steps.get(self.here.step)

    @property
    def undo_targets(self) -> list[str]:
        """What no budget should take: the `starts`, and what a %redo or an %undo needs, now and after a restart."""
        last = next((place.snapshot for place in reversed(self.past) if place.snapshot), None)
        left = self.future[-1].places[-1].snapshot if self.future else None
        return [snapshot for snapshot in (*self.starts, left, last, self.current) if snapshot]

    @property
    def has_work(self) -> bool:
        """Whether more has happened than starts."""
        steps = (self.steps.get(place.step) for place in self.places())
        return bool(self.future) or any(not step or not step.is_start for step in steps)

    def places(self) -> list[Place]:
        """The present one, and then the past ones, newest first."""
        return [self.here, *reversed(self.past)]

    def snapshots(self) -> Iterator[tuple[Place, str]]:
        """Those of the `places`, newest first."""
        for place in self.places():
            step = self.steps.get(place.step)
            for snapshot in (place.snapshot, *reversed(step.snapshots if step else ())):
                if snapshot:
                    yield place, snapshot

    def mark_start(self, step: Step) -> None:
        if step.before and step.before not in self.starts:
            self.starts = [*self.starts[1 - _MOST_STARTS :], step.before]

    def line(self) -> Line:
        return Line([*self.past], self.here, [*self.future])

    def return_to(self, line: Line) -> None:
        self.past, self.here, self.future = line

    def saved(self, snapshot: str | None) -> None:
        self.here = Place(self.here.step, snapshot)
        if snapshot and (step := self.step_here):
            step.add_snapshot(snapshot)

    def missed(self) -> None:
        """The present state couldn't be saved again, so its older snapshot is `stale` to any route."""
        self.here = Place(self.here.step, self.current and "missed")

    def _go_on(self, place: Place) -> None:
        self.past = [*self.past[1 - _MOST_PLACES :], self.here]
        self.here = place

    def add(self, step: Step) -> None:
        step.parent, step.before = self.here
        self._go_on(Place(self.steps.add(step).id))

    def variables_lost(self) -> None:
        """That counts as a step only if a snapshot can bring them back."""
        if self.current:
            self.add(Step("restart"))
        elif not (step := self.step_here) or step.kind != "restart":
            self.here = Place(self.steps.add(Step("restart", self.here.step)).id)

    def place_of(self, node: Node) -> Place:
        step, moment = self.steps.with_snapshot(node.id), node.manifest.moment
        if not step:
            step = Step("snapshot", None, moment.count, moment.code, began=node.created, snapshots=[node.id])
            step.kind = "start" if moment.taken == "template" else step.kind
            self.steps.add(step)
        return Place(step.id, node.id)

    def restored(self, node: Node) -> None:
        self._go_on(self.place_of(node))

    def resumed(self, line: Line, place: Place, node: Node, *, can_redo: bool) -> None:
        """Go on at a place on an earlier kernel's line."""
        left, at = self.here, next((at for at, one in enumerate(line.past) if one is place), None)
        self.past, self.here, self.future = line.past[:at], Place(place.step, node.id), [*line.future]
        if can_redo:
            self.future.append(Undone(place.step, [left]))

    def _arrive(self, place: Place, node: Node) -> None:
        self.here = Place(place.step, node.id) if self.steps.get(place.step) else self.place_of(node)

    def route_back(self, back: int, kept: Container[str]) -> Route:
        """To before the last `back` steps."""
        if not self.past:
            raise SnapshotNotFound("There is nothing to undo", "`%restore NAME` goes to any snapshot")
        if back > len(self.past):
            raise self._no_way(f"There are only {len(self.past)} steps to undo", back, kept)
        if (place := self.past[-back]).snapshot in kept:
            return Route(place, place)
        if route := self._route(place, kept):
            return route
        what = "the last cell" if back == 1 else f"the last {back} cells"
        raise self._no_way(f"There is no snapshot from just before {what}", back, kept)

    def route_before(self, step: Step, kept: Container[str]) -> Route:
        """To the state that a cell ran in."""
        return self.route_to(step.parent or "", f"just before [{step.count}]", kept)

    def route_to(self, step: str, what: str, kept: Container[str]) -> Route:
        """To a step's state, as it was when the next on this branch began."""
        following = self.steps.following(step, self.here.step)
        if route := self._route(Place(step, following.before if following else None), kept):
            return route
        raise self._no_way(f"There is no snapshot from {what}", self._distance(Place(step)) or 1, kept)

    def _distance(self, wanted: Place) -> int | None:
        """How far back that stay is, or else the last one in its state."""
        stays = [
            (place != wanted, n) for n, place in enumerate(self.past[::-1], 1) if place.step == wanted.step
        ]
        return min(stays)[1] if stays else None

    def _route(self, target: Place, kept: Container[str]) -> Route | None:
        replay: list[Step] = []
        for step in self.steps.branch(target.step):
            wanted = replay[-1].before if replay else target.snapshot
            for snapshot in [wanted, *reversed(step.snapshots)]:
                if snapshot in kept:
                    back, stale = self._distance(Place(step.id, wanted)), wanted not in (None, snapshot)
                    return Route(
                        Place(step.id, snapshot), self.past[-back] if back else None, replay[::-1], stale
                    )
            if not step.replayable:
                break
            replay.append(step)
        return None

    def _no_way(self, cause: str, back: int, kept: Container[str]) -> SnapshotNotFound:
        usable = [n for n, place in enumerate(reversed(self.past), 1) if place.snapshot in kept]
        if not usable:
            return SnapshotNotFound(
                f"{cause}, and none earlier", "`%autosnapshot every` takes one for each cell"
            )
        nearest = min(usable, key=lambda n: (n < back, abs(n - back)))
        more = f", but undoes {nearest - back} more than you asked for" * (nearest > back)
        return SnapshotNotFound(cause, f"`%undo {nearest}` has one{more}")

    def undone(self, route: Route, node: Node) -> None:
        at = next((at for at, place in enumerate(self.past) if place is route.stay), None)
        if at is None:
            left, self.past = [self.here], [*self.past[1 - _MOST_PLACES :], self.here]
        else:
            left, self.past = [*self.past[at + 1 :], self.here], self.past[:at]
        self._arrive(route.place, node)
        self.future = [*self.future[1 - _MOST_UNDOS :], Undone(self.here.step, left)]

    def redo_target(self, kept: Container[str]) -> str:
        if not self.future:
            raise SnapshotNotFound(
                "There is nothing to redo", "it follows an %undo, and `%snapshots` lists the rest"
            )
        if not (snapshot := self.future[-1].places[-1].snapshot) or snapshot not in kept:
            raise SnapshotNotFound(
                "The state that %undo left is no longer kept", "`%snapshots` lists those that are"
            )
        return snapshot

    def redone(self, node: Node) -> None:
        """If other steps have followed the %undo, this is one more, and the next %undo returns to them."""
        target, (*skipped, left) = self.future.pop()
        self.past = [*self.past, self.here, *(skipped if target == self.here.step else [])][-_MOST_PLACES:]
        self._arrive(left, node)

    def dumps(self, *, whole: bool = False) -> str:
        line = {**self.line()._asdict(), "starts": self.starts, "id": self.id}
        steps = list(map(vars, self.steps)) if whole else self.steps.handed_over()
        return json.dumps({"format": _FORMAT, **line, "steps": steps})

    @classmethod
    def loads(cls, text: str) -> History:
        """Raises ValueError, TypeError or KeyError if it is no history."""
        data, history = dict(json.loads(text)), cls()
        history.steps = Steps()
        if "format" not in data:  # the first one had snapshots alone
            data = {
                "past": [("", snapshot) for snapshot in data["past"]],
                "here": ("", data["current"]),
                "future": [("", [("", one) for one in (*over, left)]) for left, over in data["future"]],
                "steps": [],
            }
        history.starts, history.id = data.get("starts", []), data.get("id", history.id)
        history.steps.take_over(data["steps"])
        history.here, history.past = Place(*data["here"]), [Place(*place) for place in data["past"]]
        history.future = [Undone(to, [Place(*place) for place in places]) for to, places in data["future"]]
        return history
