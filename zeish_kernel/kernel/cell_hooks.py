"""What a session does around cells: files in and out for every context, and the timeline for the default one."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable

from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel import advice, magic_cells
from zeish_kernel.kernel.autosnapshots import Autosnapshots
from zeish_kernel.kernel.cache import Cache
from zeish_kernel.kernel.cell import Cell, State, about_missing_files
from zeish_kernel.kernel.context import Context
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.machine_slot import MachineSlot
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.kernel.steps import Outcome, Step
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.workspace import Workspace

_RUN_ALL = 3
"""So many cells at once are taken for a Run All."""


class WorkspaceHooks:
    """A `CellHooks`, where its methods are described."""

    def __init__(self, workspace: Workspace, guest: Callable[[], Guest], say: Callable[[str], None]) -> None:
        self._workspace = workspace
        self._guest = guest
        self._say = say

    async def instead(self, cell: Cell) -> bool:
        return False

    async def before(self, cell: Cell) -> None:
        machine = self._guest().machine
        machine.driver.hold_room()
        if not cell.silent and magic_cells.counts(cell.code):  # going back must still work
            await machine.report_damage()
        await self._workspace.catch_up(machine, self._say)

    def has_work_after(self, cell: Cell) -> bool:
        return self._workspace.in_use and not (cell.pending and cell.pending.no_files)

    async def after(self, cell: Cell, reply: Message | None) -> None:
        machine, no_files = self._guest().machine, bool(reply and cell.pending and cell.pending.no_files)
        try:
            await cell.interruptibly(self._workspace.sync(machine, self._say, no_files=no_files))
        except ZeishError as error:
            self._say(f"The cell's files are not all out yet. {error}")
        if reply and (text := advice.for_cell(cell, reply, machine)):
            self._say(text)
        missing = about_missing_files(cell.last_printed) + (
            str(reply.content.get("evalue", ""))[:2000] if reply else ""
        )
        if missing and (text := await self._workspace.explain(missing)):
            self._say(text)

    def ended(self, cell: Cell) -> None:
        pass

    @property
    def has_idle_work(self) -> bool:
        return False

    async def idle(self) -> None:
        pass

    def kernel_ended(self) -> None:
        pass


def _outcome(cell: Cell) -> Outcome:
    if cell.state is State.REPLACED and not cell.stopped_by:
        return "ok"
    reply = cell.pending.reply if cell.pending and cell.state is State.FINISHING else None
    if not reply or reply.asks_to_exit or reply.content.get("ename") == "KeyboardInterrupt":
        return "stopped"
    return "ok" if reply.content.get("status") == "ok" else "error"


class TimelineHooks(WorkspaceHooks):
    """The default context's cells are also the timeline's steps, and may use the magics."""

    def __init__(
        self,
        workspace: Workspace,
        machines: MachineSlot,
        timeline: Timeline,
        autosnapshots: Autosnapshots,
        cache: Cache,
        context: Context,
        serve_lone_magic: Callable[[Cell], Awaitable[bool]],
    ) -> None:
        super().__init__(workspace, lambda: machines.current, context.say)
        self._machines = machines
        self._timeline = timeline
        self._autosnapshots = autosnapshots
        self._cache = cache
        self._context = context
        self._serve_lone_magic = serve_lone_magic
        self._told_of_keep = False
        self._run: list[Step] = []  # the first steps of those that have followed each other with no pause

    async def instead(self, cell: Cell) -> bool:
        if not cell.silent and not cell.repeats:
            autosnapshots = self._autosnapshots
            autosnapshots.attended = autosnapshots.for_cache or bool(cell.request.content.get("allow_stdin"))
        return await self._serve_lone_magic(cell)

    async def before(self, cell: Cell) -> None:
        key = ""
        if is_step := not cell.silent and magic_cells.counts(cell.code):
            await self._autosnapshots.before_change()
            key = await self._cache.begin(cell)
        await super().before(cell)
        if is_step:
            cell.step = self._timeline.begin_step(cell.code, cell.id)
            cell.step.key, cell.step.asked = key, cell.asked
            if cell.repeats:
                cell.step.repeats, cell.step.differs = cell.repeats.repeats or cell.repeats.id, True

    def has_work_after(self, cell: Cell) -> bool:
        has_own = self._autosnapshots.mode == "every" or self._should_tell_of_keep(cell)
        return super().has_work_after(cell) or has_own

    def _should_tell_of_keep(self, cell: Cell) -> bool:
        may_keep = self._machines.current.machine.runtime.may_keep
        return may_keep and not self._told_of_keep and advice.installs_packages(cell.code)

    async def after(self, cell: Cell, reply: Message | None) -> None:
        if reply and cell.step:
            self._machines.last_step = cell.count, cell.code
        await super().after(cell, reply)
        if not reply:
            return
        if reply.content.get("status") == "ok" and self._should_tell_of_keep(cell):
            self._told_of_keep = True
            self._say(advice.KEEP)
        if self._autosnapshots.mode == "every":
            await self._autosnapshots.take_if_due(Turn.HELD)

    def ended(self, cell: Cell) -> None:
        history = self._timeline.history
        if step := cell.step:
            step.count, step.outcome, step.output = cell.count, _outcome(cell), cell.output
            step.ended, step.moved = time.time(), cell.state is State.REPLACED and not cell.stopped_by
            step.replayable = step.outcome != "stopped" and not step.moved and step.code == cell.code
            self._run = [*self._run, step][:_RUN_ALL]
            if len(self._run) + self._context.waiting >= _RUN_ALL:
                history.mark_start(self._run[0])
            self._timeline.end_step()
        elif cell.count and cell.state is State.FINISHING and (here := history.step_here):
            here.add_passed(cell.id, cell.count)
            self._timeline.changed()
        if not self._context.waiting:
            self._run = []

    @property
    def has_idle_work(self) -> bool:
        return self._autosnapshots.due or self._cache.is_due

    async def idle(self) -> None:
        await self._autosnapshots.take_if_due(Turn.WAIT)
        await self._cache.update_if_due()

    def kernel_ended(self) -> None:
        self._timeline.variables_lost()
        self._machines.last_step = 0, ""
