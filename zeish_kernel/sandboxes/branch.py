"""Writes what a clone of a notebook does into that notebook's history, as a branch."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from zeish_kernel.base.tasks import log, to_the_end
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.kernel.steps import LONGEST_CODE, Step
from zeish_kernel.kernel.transcript import Transcript
from zeish_kernel.sandboxes.box import Box
from zeish_kernel.sandboxes.origin import Branch
from zeish_kernel.settings.secrets import masked
from zeish_kernel.store import branches, names


@dataclass
class Act:
    """What its taker tells of a step."""

    shown: Transcript | None = None
    failed: bool = False
    count: int = 0

    def hear(self, message: Message) -> None:
        if self.shown:
            self.shown.add(message)

    def print(self, name: str, text: str | None) -> None:
        if text and self.shown:
            self.shown.add(Message.new("stream", {"name": name, "text": text}))


@contextlib.asynccontextmanager
async def step(box: Box, code: str, *, is_cell: bool = True) -> AsyncIterator[Act]:
    """For any other sandbox it does nothing. Unless it `is_cell`, the code wouldn't do the same in the notebook."""
    if not (branch := box.origin.branch) or not code.strip():
        yield Act()
        return
    runtime, machine, act = box.session.runtime, box.machine, Act(Transcript())
    store, text = runtime.store, masked(code, runtime.settings.secrets)
    new = Step("clone", code=text[:LONGEST_CODE], outcome="running", branch=branch.name)
    new.kind = "cell" if is_cell and len(text) <= LONGEST_CODE else "clone"
    if box.last_step[0] == machine.id:
        new.parent = box.last_step[1]
    else:  # it has been started, woken or restored
        new.before = await store.call(
            lambda: names.nearest(store, machine.origin.id, names.entries(store, branch.scope))
        )
    box.last_step = machine.id, new.id
    try:
        with contextlib.suppress(ZeishError):
            await store.call(branches.put, store, branch.scope, dict(vars(new)), branch.notebook)
        new.outcome = "stopped"
        yield act
        new.outcome = "error" if act.failed else "ok"
    except ZeishError as error:
        act.print("stderr", f"{error}\n")
        raise
    finally:
        new.count, new.ended = act.count, time.time()
        await to_the_end(_conclude(box, branch, new, act))


async def _conclude(box: Box, branch: Branch, new: Step, act: Act) -> None:
    session, store = box.session, box.session.runtime.store
    await branches.outputs(store, branch.scope).write(f"output {new.id}", act.shown and act.shown.summary())
    try:
        async with contextlib.AsyncExitStack() as stack:
            if await session.take_free_turn(stack) and box.last_step == (session.machine.id, new.id):
                ref = branches.ref(branch.scope, branch.name, new.id, is_fork=box.origin.is_fork)
                new.add_snapshot((await session.snapshot(Turn.HELD, [ref])).id)
    except ZeishError as error:
        log.info("A step of the branch %s has no snapshot. %s", branch.name, error)
    with contextlib.suppress(ZeishError):
        await store.call(branches.put, store, branch.scope, vars(new), branch.notebook)
