"""The host's side of `%recover`. The pickle goes from a throw-away clone to the kernel: the host only carries it."""

from __future__ import annotations

from zeish_kernel.base.fields import Answer, Fields
from zeish_kernel.base.sizes import format_size
from zeish_kernel.errors import RequestRefused, SnapshotNotFound
from zeish_kernel.inspection import reader
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine.machine import Machine
from zeish_kernel.magics import past
from zeish_kernel.magics.views import markup, steps
from zeish_kernel.store.records import Node

_MOST_VARIABLES = 100_000


async def recover(session: Session, cell: Cell, fields: Fields) -> Json:
    is_all, python = fields.flag("all"), fields.text("python")
    wanted = {
        "names": fields.texts("names", 1000, 200),
        "shared": fields.texts("shared", _MOST_VARIABLES),
        "python": python,
    }
    if (name := fields.optional("source")) or not is_all:
        node, source = await past.source(session, cell, name, past.FROM)
    else:
        node, source = await _last_python(session)

    async def carry() -> dict[str, str]:
        async with reader.opened(session.runtime, session.workspace, node) as clone:
            survey = Answer((await clone.ask("export", wanted)).data)
            sizes, left = await _choose(session.machine, survey, source, is_all)
            for name in fields.each("without", str):
                sizes.pop(name, None)
            _check_size(session.machine, max(sizes.values(), default=0))
            request, size = {"send": list(sizes), "marked": is_all, "python": python}, 0
            while piece := b"".join((await clone.ask("export", request)).blobs[:1]):
                _check_size(session.machine, size := size + len(piece))
                await session.machine.call("kernel.ask", {"op": "recovered"}, piece)
                request = {}
            return left

    async with session.runtime.store.releasing(node):
        return {"source": source, "left": await cell.interruptibly(carry())}


async def _last_python(session: Session) -> tuple[Node, str]:
    """The newest snapshot from before this Python began, pinned, and words for it."""
    history, kept, store = session.history, await session.timeline.kept(), session.runtime.store
    places = history.places()
    if earlier := await session.resuming.find():
        places += [earlier.line.here, *reversed(earlier.line.past)]
    has_passed = False
    for place in places:
        step = history.steps.get(place.step)
        if step and step.is_start:
            has_passed = True
        elif has_passed and place.snapshot in kept:
            return await store.acquire(store.pin, str(place.snapshot)), steps.state(step)
    raise SnapshotNotFound(
        "No snapshot is kept from an earlier Python of this notebook",
        "name one, as in `%recover --all --from NAME`",
    )


async def _choose(
    machine: Machine, survey: Answer, source: str, is_all: bool
) -> tuple[dict[str, int], dict[str, str]]:
    """The size of each variable that can travel, and why each of the others can't."""
    if name := survey.optional("missing"):
        close = " or ".join(f"`{markup.one_line(other, 60)}`" for other in survey.texts("close", 3))
        where = f"the snapshot from {source}" if " " in source else f"the snapshot {source}"
        cure = f"did you mean {close}?" if close else "name another snapshot with --from"
        raise RequestRefused(f"There is no variable `{markup.one_line(name, 60)}` in {where}", cure)
    listed = survey.inner("variables")
    variables = {name: listed.inner(name) for name in listed.names(_MOST_VARIABLES, 200)}
    left = {
        name: markup.one_line(why, 300) for name, one in variables.items() if (why := one.optional("why"))
    }
    if left and not is_all:
        name, why = next(iter(left.items()))
        cause = f"`{markup.one_line(name, 60)}` can't be pickled ({why})"
        raise RequestRefused(cause, "go back to it whole, with `%undo` or `%restore`")
    if is_all:
        needed = sorted({module for one in variables.values() for module in one.each("modules", str)})
        answer = await machine.call("kernel.ask", {"op": "lacking", "modules": needed})
        lacking = set(Answer(answer.data).each("modules", str))
        for name, one in variables.items():
            if modules := lacking.intersection(one.each("modules", str)):
                left[name] = f"it needs {markup.one_line(min(modules), 60)}, which this machine lacks"
    return {name: one.whole("size") or 0 for name, one in variables.items() if name not in left}, left


def _check_size(machine: Machine, size: int) -> None:
    if size > (most := machine.platform.hardware.memory * 3 // 4):
        raise RequestRefused(
            f"Pickled, that takes over the {format_size(most)} that %recover carries to this machine",
            "raise the `memory` setting and restart the kernel, or `%restore` that snapshot",
        )
