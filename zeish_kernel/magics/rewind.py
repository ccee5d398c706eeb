"""Going back, for `%undo` and for the panel."""

from __future__ import annotations

from collections.abc import Container, Coroutine
from dataclasses import dataclass
from typing import Any

from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.kernel import replay
from zeish_kernel.kernel.history import History, Route
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.steps import Step
from zeish_kernel.kernel.timeline import FindRoute
from zeish_kernel.magics.views import steps as view


@dataclass
class Rewound:
    target: Step | None
    undone: list[Step] | None
    """Newest first. None if a restore was among them."""
    replaying: Coroutine[Any, Any, str | None] | None
    """To be awaited. It says why the replay stopped short, if it did."""


def before_cell(count: int) -> FindRoute:
    """`%undo --to N`."""

    def find(history: History, kept: Container[str]) -> Route:
        if not (step := history.steps.numbered(count, history.here.step)):
            raise SnapshotNotFound(
                f"No cell [{count}] has led to this state",
                "give the number of one that has run and wasn't undone, or `%restore` a snapshot",
            )
        return history.route_before(step, kept)

    return find


def offer(session: Session, route: Route) -> str:
    """What a replay would do, as a clause after its subject."""
    base = view.state(session.timeline.history.steps.get(route.place.step))
    cells = view.numbers(route.replay)
    theirs = "its" if len(route.replay) == 1 else "their"
    return (
        f"goes back to {base} and runs {cells} again, which repeats {theirs} side effects, "
        "such as requests and writes outside the machine"
    )


async def go(session: Session, route: Route) -> Rewound:
    """Needs the default context's turn. The replay, if any, begins when that is given up."""
    history = session.timeline.history
    left = history.here.step
    await session.timeline.undo(route)
    target = route.replay[-1] if route.replay else history.steps.get(history.here.step)
    undone = history.steps.between(target.id, left) if target else None
    return Rewound(target, undone, replay.start(session.default, route.replay) if route.replay else None)
