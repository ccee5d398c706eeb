"""What a session does around cells: files in and out for every context, and the timeline for the default one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel import advice, magic_cells
from zeish_kernel.kernel.cell import Cell, State
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.machine_slot import MachineSlot
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.steps import REPEATS, Outcome, Step
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.workspace import Workspace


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
        await self._workspace.before_cell(machine, cell, self._say)

    def has_work_after(self, cell: Cell) -> bool:
        return self._workspace.in_use and not (cell.pending and cell.pending.no_files)

    async def after(self, cell: Cell, reply: Message | None) -> None:
        machine, no_files = self._guest().machine, bool(reply and cell.pending and cell.pending.no_files)
        try:
            await cell.interruptibly(self._workspace.after_cell(machine, self._say, no_files=no_files))
        except ZeishError as error:
            self._say(f"The cell's files are not all out yet. {error}")
        if reply and (text := advice.for_cell(cell, reply, machine)):
            self._say(text)

    def ended(self, cell: Cell) -> None:
        self._workspace.cell_ended(cell)

    @property
    def has_idle_work(self) -> bool:
        return False

    async def idle(self) -> None:
        pass

    def kernel_ended(self) -> None:
        pass


def _outcome(cell: Cell) -> Outcome:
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
        say: Callable[[str], None],
        serve_lone_magic: Callable[[Cell], Awaitable[bool]],
    ) -> None:
        super().__init__(workspace, lambda: machines.current, say)
        self._machines = machines
        self._timeline = timeline
        self._serve_lone_magic = serve_lone_magic
        self._told_of_keep = False
        self._step: Step | None = None

    async def instead(self, cell: Cell) -> bool:
        return await self._serve_lone_magic(cell)

    async def before(self, cell: Cell) -> None:
        await super().before(cell)
        if not cell.silent and magic_cells.counts(cell.code):
            self._step = self._timeline.begin_step(cell.code, cell.id)
            self._step.repeats = str(cell.request.metadata.get(REPEATS, ""))[:100]
        else:
            self._machines.prestart.guess(cell.code, self._timeline.scope)

    def has_work_after(self, cell: Cell) -> bool:
        has_own = cell.deferred or self._timeline.mode == "every" or self._should_tell_of_keep(cell)
        return super().has_work_after(cell) or bool(has_own)

    def _should_tell_of_keep(self, cell: Cell) -> bool:
        may_keep = self._machines.current.machine.runtime.may_keep
        return may_keep and not self._told_of_keep and advice.installs_packages(cell.code)

    async def after(self, cell: Cell, reply: Message | None) -> None:
        if reply and self._timeline.in_step:
            self._machines.last_step = cell.count, cell.code
        await super().after(cell, reply)
        if not reply:
            return
        if reply.content.get("status") == "ok" and self._should_tell_of_keep(cell):
            self._told_of_keep = True
            self._say(advice.KEEP)
        if cell.deferred and reply.content.get("status") == "ok":
            await cell.to_its_end(cell.deferred())
        if self._timeline.mode == "every":
            await self.idle()

    def ended(self, cell: Cell) -> None:
        super().ended(cell)
        self._machines.prestart.drop()
        history, step, self._step = self._timeline.history, self._step, None
        if step:
            step.count, step.outcome = cell.count, _outcome(cell)
            step.replayable = step.outcome != "stopped" and step.code == cell.code
            self._timeline.end_step()
        elif cell.count and cell.state is State.FINISHING and (here := history.steps.get(history.here.step)):
            here.add_passed(cell.id, cell.count)
            self._timeline.changed()

    @property
    def has_idle_work(self) -> bool:
        guest = self._machines.guest
        return self._timeline.wants_snapshot and bool(
            guest and guest.kernel and not guest.kernel.ended.done()
        )

    async def idle(self) -> None:
        if self.has_idle_work:
            await self._timeline.autosnapshot()

    def kernel_ended(self) -> None:
        self._timeline.variables_lost()
        self._machines.last_step = 0, ""
