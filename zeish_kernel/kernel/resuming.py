"""Keeps a notebook's last state for its next kernel, and takes that kernel there."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass, replace
from datetime import datetime

from zeish_kernel.base.tasks import Tasks, as_error, log, to_the_end
from zeish_kernel.errors import MachineError, SnapshotError, SnapshotNotFound, ZeishError
from zeish_kernel.kernel.autosnapshots import Autosnapshots
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.history import History, Line, Place
from zeish_kernel.kernel.moves import Moves
from zeish_kernel.kernel.owner import Owner, Transition, Turn
from zeish_kernel.kernel.steps import Step
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import endings, names
from zeish_kernel.store.endings import Ending
from zeish_kernel.store.records import Moment, Node, Ref

_GATHER_SECONDS = 0.2


@dataclass
class LeftOff:
    """Where the notebook's last kernel ended."""

    ending: Ending
    line: Line
    place: Place | None
    """The newest on that line of which a snapshot is kept."""
    snapshot: str
    step: Step | None

    @property
    def when(self) -> str:
        return f"{datetime.fromtimestamp(self.ending.time):%Y-%m-%d %H:%M}"

    def gone(self) -> SnapshotNotFound:
        return SnapshotNotFound(
            f"The state in which this notebook's last kernel ended ({self.when}) is no longer kept",
            "run its cells again. The project has their files",
        )


@dataclass
class Resumed:
    left_off: LeftOff
    caveat: str = ""
    """What it couldn't bring back."""
    can_redo: bool = False
    """This kernel had a state of its own."""


class Resuming:
    def __init__(
        self,
        runtime: Runtime,
        owner: Owner,
        timeline: Timeline,
        moves: Moves,
        autosnapshots: Autosnapshots,
        key: str,
    ) -> None:
        """Only a notebook's session has a `key`."""
        settings = runtime.settings
        self.mode = settings.resume if key and settings.magics else "never"
        self.offer: LeftOff | None = None
        """Until the user has answered it, or has run a cell."""
        self._store = runtime.store
        self._owner = owner
        self._timeline = timeline
        self._moves = moves
        self._autosnapshots = autosnapshots
        self._tasks = Tasks()
        self._noted: object = None
        self._is_noting = False
        self._writing = asyncio.Lock()

    async def start(self, *, fresh: bool) -> None:
        """A `fresh` kernel's steps follow on from the last one's, and it gets the offer."""
        if self.mode == "never":
            return
        self._timeline.watchers.append(self._changed)
        if fresh:
            self.offer = await self.find()
            if self.offer and (step := self._timeline.history.step_here):
                step.parent = self.offer.line.here.step

    async def find(self) -> LeftOff | None:
        """The timeline gets that kernel's steps."""
        store, timeline = self._store, self._timeline
        if not (ending := await store.call(endings.last, store, timeline.scope, timeline.history.id)):
            return None
        kept = await store.call(names.reachable, store, timeline.scope, templates=False)
        earlier, steps = History.loads(ending.history), timeline.history.steps
        steps.put_first(earlier.steps)
        if last := steps.get(earlier.here.step):
            last.left_off = ending.time
        place, snapshot = next((one for one in earlier.snapshots() if one[1] in kept), (None, ""))
        return LeftOff(ending, earlier.line(), place, snapshot, steps.get(place.step) if place else last)

    def decline(self) -> LeftOff | None:
        """Returns what was on offer."""
        offer, self.offer = self.offer, None
        if offer:
            self._timeline.changed()
        return offer

    async def resume(self, turn: Turn | Cell) -> Resumed:
        return await self._owner.run(turn, self._resume)

    async def resume_if_always(self, turn: Turn | Cell) -> Resumed | None:
        """For when a person has shown up: a batch runner must get a fresh machine."""

        async def carry_out(transition: Transition) -> Resumed | None:
            return await self._resume(transition) if self._is_due else None

        return await self._owner.run(turn, carry_out) if self._is_due else None

    @property
    def _is_due(self) -> bool:
        return self.mode == "always" and bool(self.offer and self.offer.place)

    async def _resume(self, transition: Transition) -> Resumed:
        self.decline()
        if self.mode == "never":
            raise SnapshotNotFound("This kernel keeps no state to resume", 'set `resume` to "ask"')
        if not (found := await transition.stoppable(self.find())):
            raise SnapshotNotFound(
                "No earlier kernel of this notebook has left a state", "`%snapshots` lists what there is"
            )
        if not (place := found.place):
            raise found.gone()
        resumed = Resumed(found, can_redo=self._timeline.history.has_work)
        if place is not found.line.here:
            resumed.caveat = "No snapshot is kept from after that, so the later cells must run again."

        def arrive(history: History, node: Node) -> None:
            history.resumed(found.line, place, node, can_redo=resumed.can_redo)
            if not node.memory:
                history.variables_lost()

        store, is_exact = self._store, found.ending.exact and found.snapshot == found.line.here.snapshot
        async with store.releasing(await store.acquire(store.pin, found.snapshot)) as node:
            try:
                await self._moves.go(
                    transition, node, arrive, "resume" if is_exact else "wake", resumed.can_redo
                )
            except (MachineError, SnapshotError) as error:
                if transition.interrupted:
                    raise
                resumed.caveat = f"{error.cause}, so its files and packages are back, but not its variables."
                disk = replace(node, memory=None, manifest=replace(node.manifest, moment=Moment("disk")))
                await self._moves.go(transition, disk, arrive, "new", resumed.can_redo)
        self._autosnapshots.attended = True
        return resumed

    @property
    def is_wanted(self) -> bool:
        """Whether a person has done something here that they may want to come back to."""
        return self.mode != "never" and self._autosnapshots.attended and self._timeline.history.has_work

    def _changed(self) -> None:
        if not self._is_noting and self.is_wanted:
            self._is_noting = True
            self._tasks.spawn(self._note_later())

    async def _note_later(self) -> None:
        """In case of a kill, or a power cut."""
        await asyncio.sleep(_GATHER_SECONDS)
        await self._timeline.settle()
        self._is_noting = False
        history = self._timeline.history
        if (state := (history.here, bool(self._timeline.step))) != self._noted:
            self._noted = state
            await self._note(Ending(history.id, time.time(), history.dumps(), self._store.owner))

    async def _note(self, ending: Ending) -> None:
        store, timeline = self._store, self._timeline
        snapshots = [snapshot for _, snapshot in timeline.history.snapshots()]
        try:
            async with self._writing:
                await to_the_end(store.call(endings.keep, store, timeline.scope, ending, snapshots))
        except (ZeishError, OSError) as error:
            log.warning("This kernel's state isn't kept for the next. %s", as_error(error))

    async def save(self, *, exact: bool) -> None:
        """As the session ends. Unless that can be `exact`, the last automatic snapshot serves."""
        timeline, saved = self._timeline, None
        await self.close()
        if exact:
            with contextlib.suppress(ZeishError):
                saved = await timeline.save([Ref(timeline.scope, "auto")], tidy=False)
        history = timeline.history
        await self._note(Ending(history.id, time.time(), history.dumps(whole=True), exact=bool(saved)))

    async def close(self) -> None:
        self._is_noting = True
        await self._tasks.cancel()
