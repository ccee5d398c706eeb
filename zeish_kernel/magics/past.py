"""The host's side of `%diff`, and the snapshot that it or `%recover` reads."""

from __future__ import annotations

import contextlib

from zeish_kernel.base.fields import Fields
from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.inspection import differences
from zeish_kernel.inspection.inventories import Inventories
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.steps import Step
from zeish_kernel.magics.lookup import snapshot_named
from zeish_kernel.magics.views import diff as view
from zeish_kernel.magics.views import steps
from zeish_kernel.store.records import Node

FROM = "--from"


def _only_recovers(step: Step | None) -> bool:
    lines = [line.split()[0] for line in step.code.splitlines() if line.strip()] if step else []
    return set(lines) == {"%recover"}


async def _before_last_step(session: Session, how: str) -> tuple[Node, str]:
    """The pinned snapshot, and words for it. `how` says how the magic names another."""
    timeline, store = session.timeline, session.runtime.store
    history, kept = timeline.history, await timeline.kept()
    earlier = history.past[: len(history.past) - bool(timeline.step)]
    # Or a second try, after a typo, would bring back the very value that the first was to replace.
    last = history.past[-1] if timeline.step and history.past else history.here
    while how == FROM and earlier and _only_recovers(history.steps.get(last.step)):
        last = earlier.pop()
    if not earlier:
        raise SnapshotNotFound("No cell has run yet", f"name a snapshot, as in `{how} NAME`")
    if (snapshot := earlier[-1].snapshot) not in kept:
        cure = f"name one that `%snapshots` lists, as in `{how} NAME`"
        if place := next((place for place in reversed(earlier) if place.snapshot in kept), None):
            step = history.steps.get(place.step)
            if step and step.kind != "start":
                cure = f"`{how} {str(place.snapshot)[:8]}` takes the nearest, from {steps.state(step)}"
        raise SnapshotNotFound("There is no snapshot from just before the last cell", cure)
    return await store.acquire(store.pin, str(snapshot)), steps.state(history.steps.get(earlier[-1].step))


async def source(session: Session, cell: Cell, name: str | None, how: str) -> tuple[Node, str]:
    return (
        (await snapshot_named(session, cell, name), name) if name else await _before_last_step(session, how)
    )


async def diff(session: Session, cell: Cell, fields: Fields) -> Json:
    store = session.runtime.store
    async with contextlib.AsyncExitStack() as pins:
        older, since = await source(session, cell, fields.optional("older"), "%diff")
        await pins.enter_async_context(store.releasing(older))
        if until := fields.optional("newer"):
            newer = await pins.enter_async_context(
                store.releasing(await snapshot_named(session, cell, until))
            )
        else:
            newer = await pins.enter_async_context(session.frozen(cell))
        both = await cell.interruptibly(
            Inventories(session.runtime, session.workspace).of(older.id, newer.id)
        )
    return view.bundle(differences.between(*both), since, until or "now")
