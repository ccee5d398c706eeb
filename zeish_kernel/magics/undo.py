"""The host's side of `%undo`."""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable
from itertools import pairwise

from zeish_kernel.base.fields import Fields
from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.session import Session
from zeish_kernel.magics import looking, rewind
from zeish_kernel.magics.views import steps as view
from zeish_kernel.magics.views.markup import Bundle


async def undo(session: Session, cell: Cell, fields: Fields) -> None:
    began, timeline = time.monotonic(), session.timeline
    count, back = fields.whole("to"), fields.whole("steps") or 1
    own = timeline.history.here.step if timeline.in_step else None  # a cell that has other code too
    route = await timeline.route(
        rewind.before_cell(count)
        if count
        else lambda history, kept: history.route_back(back + bool(own), kept)
    )
    if route.replay and not fields.flag("replay"):
        # A cell with other code is a step itself, so the next one's count would be another.
        same = f" --to {count}" if count else f" {back + bool(own)}" if back + bool(own) > 1 else ""
        how = f"`%undo{same} --replay`"
        if not fields.has("replay"):
            how = "this machine is from an earlier release, but Undo in JupyterLab's toolbar"
        raise SnapshotNotFound(
            f"There is no snapshot from {view.state(route.replay[-1])}, as when cells are run all at once",
            f"{how} {rewind.offer(session, route)}",
        )
    went = await rewind.go(session, route)
    undone = None if went.undone is None else [step for step in went.undone if step.id != own]
    detail = f"{time.monotonic() - began:.2f} s, %redo returns"
    if not went.replaying:
        only_looked = bool(undone) and all(map(looking.only_looks, undone or []))
        note = _further(timeline.history) if only_looked else ""
        return await session.default.frontend.show(
            view.undone(went.target, undone, detail, note), cell.request
        )

    transient = {"display_id": os.urandom(8).hex()}

    async def show(kind: str, data: Bundle) -> None:
        await session.default.frontend.publish(
            kind, {"data": data, "metadata": {}, "transient": transient}, cell.request
        )

    async def follow(replaying: Awaitable[str | None]) -> None:
        if why := await replaying:
            text = f"The replay stopped short: {why}. `%redo` returns to before it."
            session.runtime.notify(text)
            return await show("update_display_data", {"text/plain": text})
        await show("update_display_data", view.undone(went.target, undone, detail, f"Ran {cells} again."))

    cells = view.numbers(route.replay)
    await show("display_data", view.undone(went.target, undone, detail, f"Running {cells} again…"))
    session.tasks.spawn(follow(went.replaying))


def _further(history: History) -> str:
    """Which %undo, from here, takes back a step that did something."""
    places = [history.here, *reversed(history.past)]
    for back, (place, before) in enumerate(pairwise(places), 1):
        step = history.steps.get(place.step)
        if step and step.parent != before.step:  # a restore led there
            step = None
        if not step or not looking.only_looks(step):
            magic = "`%undo` again" if back == 1 else f"`%undo {back}`"
            return (
                f"That only looked at values. {magic} takes back {view.label(step) if step else 'a restore'}"
            )
    return ""
