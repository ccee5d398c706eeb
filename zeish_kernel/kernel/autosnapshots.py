"""When a session takes the snapshots that %undo needs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from zeish_kernel.base.tasks import as_error
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.history import Place
from zeish_kernel.kernel.machine_slot import MachineSlot
from zeish_kernel.kernel.owner import Owner, Transition, Turn
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.store.records import Ref

_AFFORDABLE_SECONDS = 1


class Autosnapshots:
    """`auto` takes one before each cell. It takes `idle`'s too, so that the wait for a large one is mostly nobody's."""

    def __init__(
        self, mode: str, owner: Owner, timeline: Timeline, machines: MachineSlot, say: Callable[[str], None]
    ) -> None:
        self.mode = mode
        self.attended = False
        """The last cell's request allowed stdin, as no batch runner's does, or the session runs `for_cache`."""
        self.for_cache = False
        self._owner = owner
        self._timeline = timeline
        self._machines = machines
        self._say = say
        self._tried: Place | None = None
        self._taken: Place | None = None
        self._told = ""

    def set_mode(self, mode: str) -> None:
        self.mode, self._tried = mode, None

    @property
    def due(self) -> bool:
        """Whether the present state lacks one that the mode would give it."""
        here, guest = self._timeline.history.here, self._machines.guest
        wanted = self.attended if self.mode == "auto" else self.mode != "off"
        alive = guest and guest.kernel and not guest.kernel.ended.done()
        return bool(wanted and alive and not here.snapshot and here is not self._tried)

    async def take_if_due(self, turn: Turn) -> None:
        async def take(transition: Transition) -> None:
            if self.due:
                await self._take(transition)

        with contextlib.suppress(ZeishError):  # the session is restarting, or has ended
            if self.due:  # to ask for the turn wakes a kernel that sleeps
                await self._owner.run(turn, take)

    async def before_change(self) -> None:
        """For one who has the turn. A thread or a callback may have changed anything since the last snapshot."""
        await self._owner.caught_up()
        if self.mode != "every" and not (self.mode == "auto" and self.attended):
            return
        # An older snapshot of this state is always replaced, or an undo would take it for the right one.
        if self.mode == "auto" and not self._timeline.history.current:
            affordable = max(_AFFORDABLE_SECONDS, time.monotonic() - self._timeline.saved_at)
            if await self._machines.current.machine.snapshot_takes_over(affordable):
                return
        await self._owner.aside(self._take)

    async def _take(self, transition: Transition) -> None:
        timeline, history = self._timeline, self._timeline.history
        self._tried = before = history.here
        try:
            node = await timeline.save([Ref(timeline.scope, "auto")])
        except Exception as failure:
            history.missed()
            self._tried = history.here
            text = f"No automatic snapshot was taken, so %undo can't come back here. {as_error(failure)}"
            if text != self._told and not self._owner.ended:
                self._say(text)
            self._told = text
        else:
            self._told = ""
            if history.current == node.id:
                if before is self._taken and before.snapshot:
                    timeline.upkeep.replaced.add(before.snapshot)
                self._taken = history.here
