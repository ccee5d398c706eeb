"""`%undo`, and the words that it shares with the panel."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Container
from itertools import pairwise

from zeish_kernel.base.fields import Fields
from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.kernel.cell import Cell, Interrupted
from zeish_kernel.kernel.history import History, Route
from zeish_kernel.kernel.moves import NeedsReplay, Rewound
from zeish_kernel.kernel.session import Session
from zeish_kernel.magics import looking
from zeish_kernel.magics.views import steps as view

_STALE = (
    "That moment's own snapshot is gone. This one may differ by what threads and callbacks did between cells."
)


async def undo(session: Session, cell: Cell, fields: Fields) -> None:
    began, count = time.monotonic(), fields.whole("to")
    own = cell.step  # one that has other code too is a step
    if own:
        own.count = cell.count

    def find(history: History, kept: Container[str]) -> Route:
        if not count:
            return history.route_back((fields.whole("steps") or 1) + bool(own), kept)
        if step := history.steps.numbered(count, history.here.step):
            return history.route_before(step, kept)
        raise SnapshotNotFound(
            f"No cell [{count}] has led to this state",
            "give the number of one that has run and wasn't undone, or `%restore` a snapshot",
        )

    try:
        went = await session.moves.undo(cell, find, may_replay=fields.flag("replay"))
    except NeedsReplay as error:
        how = _replaying_magic(session.history, error.route)
        raise SnapshotNotFound(missing(error.route), f"{how} {offer(session.history, error.route)}") from None
    undone = None if went.undone is None else [step for step in went.undone if step is not own]
    note = "The check was interrupted, so any of them may differ from the first time." * bool(went.replayed)
    with contextlib.suppress(Interrupted):
        note = await cell.interruptibly(caveat(session, went))
    if went.replayed:
        note = f"Ran {view.numbers(went.replayed)} again. {note}".strip()
    elif undone and not note and all(map(looking.only_looks, undone)):
        note = _further(session.history)
    detail = f"{time.monotonic() - began:.2f} s, %redo returns"
    await session.default.frontend.show(view.undone(went.target, undone, detail, note), cell.request)


async def caveat(session: Session, went: Rewound) -> str:
    """How the state may differ from the one that was asked for."""
    if not went.replayed:
        return _STALE if went.route.stale else ""
    from zeish_kernel.magics import replay_check

    return await replay_check.check(session, went)


def missing(route: Route) -> str:
    return f"There is no snapshot from {view.state(route.replay[-1])}"


def offer(history: History, route: Route) -> str:
    """What a replay would do, as a clause after its subject."""
    base = view.state(history.steps.get(route.place.step))
    theirs = "its" if len(route.replay) == 1 else "their"
    return (
        f"goes back to {base} and runs {view.numbers(route.replay)} again, which repeats {theirs} side effects, "
        "such as requests and writes outside the machine, but not what threads and callbacks did between cells"
    )


def _replaying_magic(history: History, route: Route) -> str:
    """It names its target, since a number of steps means another once a cell has come between."""
    steps, here = history.steps, history.here.step
    following = steps.following(route.replay[-1].id, here)
    if following and steps.numbered(following.count, here) is following:
        return f"`%undo --to {following.count} --replay`"
    return "Undo in JupyterLab's toolbar, or this magic with `--replay` as the very next cell,"


def _further(history: History) -> str:
    """Which %undo, from here, takes back a step that did something."""
    for back, (place, before) in enumerate(pairwise(history.places()), 1):
        step = history.steps.get(place.step)
        if step and step.parent != before.step:  # a restore led there
            step = None
        if not step or not looking.only_looks(step):
            magic = "`%undo` again" if back == 1 else f"`%undo {back}`"
            return (
                f"That only looked at values. {magic} takes back {view.label(step) if step else 'a restore'}"
            )
    return ""
