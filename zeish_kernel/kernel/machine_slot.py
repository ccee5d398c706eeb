"""The one machine that a session has at a time: saving it, and replacing it under its contexts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from zeish_kernel.base.tasks import Tasks, as_error
from zeish_kernel.kernel import magic_cells
from zeish_kernel.kernel.cell import State
from zeish_kernel.kernel.contexts import Contexts
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.handover import LiveNote
from zeish_kernel.kernel.kernel import KernelStopped
from zeish_kernel.store.records import Moment, Node, Ref

_CODE_SHOWN = 200


class MachineSlot:
    def __init__(
        self,
        contexts: Contexts,
        note: LiveNote,
        on_adopt: Callable[[Guest], None],
        on_left: Callable[[], None],
    ) -> None:
        """`on_left` hears that a machine which was replaced has stopped."""
        self.guest: Guest | None = None
        self.note = note
        self.last_step = 0, ""
        """The count and the code of the last cell that changed the machine, which label its snapshots."""
        self._contexts = contexts
        self._context = contexts.default
        self._on_adopt = on_adopt
        self._on_left = on_left
        self._leaving = Tasks()

    @property
    def current(self) -> Guest:
        assert self.guest
        return self.guest

    def adopt(self, guest: Guest) -> None:
        moment = guest.machine.origin.manifest.moment
        self.note.move_to(guest.machine)
        self.guest, self.last_step = guest, (moment.count, moment.code)
        self._contexts.move_to(guest)
        self._on_adopt(guest)

    def _moment(self, guest: Guest, message: str = "") -> Moment:
        cell, (count, code) = self._context.current, self.last_step
        inside = cell.request.id if cell and cell.pending and cell.state is State.RUNNING else ""
        if cell and inside and not cell.silent and magic_cells.counts(cell.code):
            count, code = cell.count, cell.code
        hung = bool(cell and inside and cell.stopped_by)
        return guest.moment(inside, count=count, code=code.strip()[:_CODE_SHOWN], message=message, hung=hung)

    async def save(self, refs: Sequence[Ref], message: str = "") -> Node:
        """A snapshot with these references. It is pinned until the machine's next."""
        guest = self.current
        return await guest.machine.snapshot(lambda: self._moment(guest, message), refs)

    async def save_beside(self, ref: Ref) -> Node:
        """While a cell runs, which a copy interrupts as it wakes."""
        guest = self.current
        return await guest.machine.snapshot(
            lambda: dataclasses.replace(self._moment(guest), hung=True), [ref]
        )

    async def save_busy(self, ref: Ref) -> Node:
        """While cells run that won't stop."""
        guest = self.current
        return await guest.machine.snapshot(
            lambda: dataclasses.replace(self._moment(guest), taken="busy", cell="", hung=False), [ref]
        )

    def replace(self, new: Guest, keep_as: tuple[str, Ref] | None) -> None:
        """With `keep_as`, the old machine becomes a snapshot with that id and reference, by the next `settle`."""
        old, cell = self.current, self._context.current
        self._leaving.spawn(self._leave(old, self._moment(old), keep_as))
        old.refuse_magics()
        if cell and cell.state is State.RUNNING:
            cell.state = State.REPLACED
        self.adopt(new)
        self._context.last_count = self.last_step[0]

    async def vacate(self) -> None:
        """Stop the machine for a sleep, which is no death. It stays `current` until the next is adopted."""
        guest = self.current
        guest.on_end = lambda error: None
        self._context.slot.attach(None, KernelStopped("The kernel sleeps."))
        self.note.vacate()
        await guest.machine.stop()

    async def _leave(self, old: Guest, moment: Moment, keep_as: tuple[str, Ref] | None) -> None:
        try:
            if keep_as:
                await old.machine.snapshot(lambda: moment, [keep_as[1]], keep_as[0])
        except Exception as failure:
            self._context.say(f"The state before the restore couldn't be kept for %undo. {as_error(failure)}")
        finally:
            await old.machine.stop()
        self._on_left()

    async def settle(self) -> None:
        await self._leaving.wait()
