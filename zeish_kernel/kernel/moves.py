"""Restore, undo, redo and reset, for every front. Each happens whole, or changes nothing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Awaitable, Callable, Container, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any

from zeish_kernel.base.tasks import as_error
from zeish_kernel.errors import SnapshotNotFound, ZeishError
from zeish_kernel.kernel import advice, origins, replay, templates
from zeish_kernel.kernel.cell import Cell, Interrupted
from zeish_kernel.kernel.context import Context
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.history import History, Line, Route
from zeish_kernel.kernel.machine_slot import MachineSlot
from zeish_kernel.kernel.owner import Owner, Transition, Turn
from zeish_kernel.kernel.page import Page
from zeish_kernel.kernel.steps import Step
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.machine import choice
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import new_id
from zeish_kernel.workspace import Workspace

FindRoute = Callable[[History, Container[str]], Route]
"""Finds a way back, given the ids of the snapshots that exist."""
_Source = Callable[[Callable[[Node], Awaitable[None]]], Coroutine[Any, Any, None]]
"""Calls its argument with the pinned snapshot to go to."""


class NeedsReplay(SnapshotNotFound):
    """Only running cells again leads there, and the user hasn't agreed to that."""

    route: Route


@dataclass
class Rewound:
    route: Route
    target: Step | None
    undone: list[Step] | None
    """Newest first. None if a restore was among them."""
    left: str
    """The snapshot of the state that it left, unless that is inside a cell that won't stop."""
    replayed: list[Step] = field(default_factory=list)
    """The new step of each cell that ran again."""
    reached: str = ""
    """The snapshot after those, if one could be taken."""


class Moves:
    def __init__(
        self,
        runtime: Runtime,
        owner: Owner,
        timeline: Timeline,
        machines: MachineSlot,
        context: Context,
        workspace: Workspace,
    ) -> None:
        self._runtime = runtime
        self._owner = owner
        self._timeline = timeline
        self._machines = machines
        self._context = context
        self._workspace = workspace

    async def restore(self, turn: Turn | Cell, snapshot: str, *, undoable: bool = True) -> None:
        await self._owner.run(
            turn,
            lambda transition: self._move(transition, self._pinned(snapshot), History.restored, undoable),
        )

    async def adopt(self, turn: Turn, node: Node) -> None:
        await self._owner.run(
            turn, lambda transition: self.go(transition, node, History.restored, "wake", False)
        )

    async def reset(self, turn: Turn | Cell) -> None:
        def fresh(wake: Callable[[Node], Awaitable[None]]) -> Coroutine[Any, Any, None]:
            return templates.from_template(self._runtime, wake)

        await self._owner.run(turn, lambda transition: self._move(transition, fresh, History.restored))

    async def go(
        self,
        transition: Transition,
        node: Node,
        arrive: Callable[[History, Node], None],
        reason: str,
        undoable: bool = True,
    ) -> None:
        """Within the caller's own transition, to a pinned node. `reason` is for `Workspace.attach`."""

        async def source(wake: Callable[[Node], Awaitable[None]]) -> None:
            await wake(node)

        await self._move(transition, source, arrive, undoable, reason)

    async def redo_target(self) -> str:
        return self._timeline.history.redo_target(await self._timeline.kept())

    async def redo(self, turn: Turn | Cell) -> None:
        async def carry_out(transition: Transition) -> None:
            target = await transition.stoppable(self.redo_target())
            await self._move(transition, self._pinned(target), History.redone)

        await self._owner.run(turn, carry_out)

    async def route(self, find: FindRoute, *, may_replay: bool) -> Route:
        route = find(self._timeline.history, await self._timeline.kept())
        if route.replay and not may_replay:
            error = NeedsReplay("There is no snapshot from that moment.")
            error.route = route
            raise error
        return route

    async def undo(self, turn: Turn | Cell, find: FindRoute, *, may_replay: bool) -> Rewound:
        return await self._owner.run(turn, lambda transition: self._undo(transition, find, may_replay))

    async def _undo(self, transition: Transition, find: FindRoute, may_replay: bool) -> Rewound:
        route = await transition.stoppable(self.route(find, may_replay=may_replay))
        history, lines = self._timeline.history, list[Line]()

        def arrive(history: History, node: Node) -> None:
            lines.append(history.line())
            history.undone(route, node)

        await self._move(transition, self._pinned(str(route.place.snapshot)), arrive)
        left, target = lines[0].here, route.replay[-1] if route.replay else history.step_here
        undone = history.steps.between(target.id, left.step) if target else None
        is_stuck = self._context.current and self._context.current.stopped_by
        rewound = Rewound(route, target, undone, "" if is_stuck else str(left.snapshot))
        if route.replay:
            try:
                rewound.replayed = await transition.stoppable(
                    replay.run(self._context, route.replay, transition)
                )
            except Exception as failure:
                raise await self._turn_back(lines[0], as_error(failure)) from None
            with contextlib.suppress(ZeishError):  # then the replay can't be checked, which its result says
                rewound.reached = (await self._timeline.save([Ref(self._timeline.scope, "auto")])).id
        return rewound

    async def _turn_back(self, line: Line, error: ZeishError) -> ZeishError:
        """From a replay that stopped short. Returns the undo's error."""
        cause = f"The replay stopped short ({error.cause})"
        try:
            await self._owner.caught_up()
            await self._timeline.settle()
            back = self._pinned(str(line.here.snapshot))
            await self._move(Transition(), back, lambda history, node: history.return_to(line), False)
        except ZeishError as failure:
            return replay.ReplayFailed(f"{cause}, and the machine stays there. {failure.cause}", failure.cure)
        kind = Interrupted if isinstance(error, Interrupted) else replay.ReplayFailed
        return kind(f"{cause}, so the machine is as it was before the undo.")

    def _pinned(self, snapshot: str) -> _Source:
        async def source(wake: Callable[[Node], Awaitable[None]]) -> None:
            store = self._runtime.store
            async with store.releasing(await store.acquire(store.pin, snapshot)) as node:
                await wake(node)

        return source

    async def _move(
        self,
        transition: Transition,
        source: _Source,
        arrive: Callable[[History, Node], None],
        undoable: bool = True,
        reason: str = "",
    ) -> None:
        """The new machine starts beside the old, and only then takes its place."""
        woken: list[tuple[Guest, Page]] = []

        async def wake(node: Node) -> None:
            nonlocal reason
            page, reason = Page(self._context.frontend), reason or origins.usual_reason(node)
            growth = (
                node.manifest.platform.hardware.memory
                - self._machines.current.machine.platform.hardware.memory
            )
            with self._runtime.allowance.room_for(0, max(0, growth)):
                new = await origins.restore(
                    self._runtime, self._workspace, node, reason, self._context.frontend.comms, page.listen
                )
            async with origins.stopped_on_error(new):
                await page.prepare(new)
            woken.append((new, page))

        try:
            await transition.stoppable(source(wake))
            ((new, page),) = woken
            if error := self._context.closed or new.ended:
                raise error
        except BaseException:
            for guest, _ in woken:
                await guest.machine.stop()
            raise
        self._machines.note.files_due = reason == "restore"
        self._commit(new, page, arrive, undoable)
        await self._finish(new, page)

    def _commit(
        self, new: Guest, page: Page, arrive: Callable[[History, Node], None], undoable: bool
    ) -> None:
        timeline, old, left = self._timeline, self._machines.current, new_id() if undoable else None
        page.commit(old)
        self._machines.replace(new, (left, Ref(timeline.scope, "auto")) if left else None)
        timeline.history.saved(left)
        arrive(timeline.history, new.machine.origin)
        timeline.step, timeline.saved_at = None, time.monotonic()
        timeline.record()
        if new.machine.platform.vmm.name != old.machine.platform.vmm.name:
            choice.announce_emulation(self._runtime, new.machine.platform.vmm)
        size, before = (guest.machine.platform.hardware.memory for guest in (new, old))
        if size < before and self._runtime.settings.magics:
            self._context.say(advice.shrunk(size, before))

    async def _finish(self, new: Guest, page: Page) -> None:
        """The move has happened, so nothing here fails it."""
        with self._excusing("The page"):
            await page.finish(new)
        with self._excusing("The files"):
            await self._workspace.sync(new.machine, self._context.say)
        if not new.ended:  # else the next kernel sees to them
            self._machines.note.files_due = False
            self._timeline.record()

    @contextlib.contextmanager
    def _excusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self._context.say(f"{what} may not have followed the machine. {as_error(failure)}")
