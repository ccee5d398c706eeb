"""Remembers what each step of a clean run rested on, so that a later run can begin at the first cell that must run.

A step's key stands for its code, and for all that has run in its Python before. Its record is brought up to date after
each snapshot of its state, since threads and processes go on reading between cells. No run can go on from a step
that has no snapshot, so what that one read and wrote is counted with the next, and the guest isn't asked in between.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from typing import NamedTuple

from zeish_kernel.base.fields import Answer
from zeish_kernel.base.tasks import Tasks, as_error, log
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel import magic_cells
from zeish_kernel.kernel.autosnapshots import Autosnapshots
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.machine_slot import MachineSlot
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.moves import Moves
from zeish_kernel.kernel.owner import Owner, Transition, Turn
from zeish_kernel.kernel.step_outputs import StepOutputs
from zeish_kernel.kernel.steps import LONGEST_CODE, Step
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.machine import choice, initramfs
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Platform, Ref
from zeish_kernel.workspace import Workspace

TAG = "no-cache"
_FORMAT = 1
_MOST_PATHS = 50_000
_NO_LOOKUPS: Json = {"paths": [], "folders": []}


class Source(NamedTuple):
    """A notebook's code cell."""

    code: str
    tags: Sequence[str] = ()
    id: str = ""


@dataclass
class Record:
    step: str
    parent: str
    """The step before it in the same run, if there is one."""
    setup: dict[str, str]
    count: int = 0
    snapshot: str = ""
    doubt: str = ""
    """Why it can never be skipped."""
    inputs: Json = field(default_factory=dict)


@dataclass
class Skipped:
    steps: list[Step | None]
    """For each cell that needn't run. An empty one has None."""
    why: str
    """The next cell must."""

    def sentence(self) -> str:
        count = len(self.steps)
        skipped = "Skipped cell 1." if count == 1 else f"Skipped cells 1 to {count}." if count else ""
        return f"{skipped} {f'Cell {count + 1} runs, as {self.why}.' if self.why else 'Nothing has changed.'}".strip()


@dataclass
class _Open:
    """The step whose state the machine is in."""

    key: str
    record: Record
    cell: Cell
    guest: Guest
    lookups: Json


def _digest(*facts: object) -> str:
    return sha256(ascii(facts).encode()).hexdigest()[:32]


class Cache:
    def __init__(
        self,
        runtime: Runtime,
        owner: Owner,
        timeline: Timeline,
        machines: MachineSlot,
        moves: Moves,
        workspace: Workspace,
        autosnapshots: Autosnapshots,
        outputs: StepOutputs,
    ) -> None:
        self._runtime = runtime
        self._owner = owner
        self._timeline = timeline
        self._machines = machines
        self._moves = moves
        self._workspace = workspace
        self._autosnapshots = autosnapshots
        self._outputs = outputs
        self._open: _Open | None = None
        self._writing = Tasks()

    @property
    def _root(self) -> str:
        """A notebook's Python may have started on a used disk, which `zeish run` never does."""
        return _digest(_FORMAT, self._autosnapshots.for_cache)

    def _setup(self, platform: Platform) -> dict[str, str]:
        runtime = self._runtime
        values = {name: value for name, value in runtime.settings.trait_values().items() if name != "envs"}
        return {
            "the image has": _digest(platform.image, initramfs.code_digest()),
            "the settings have": _digest(
                sorted(values.items()), platform.hardware, self._workspace.wake_args("new")
            ),
            "the variables have": _digest(sorted(runtime.guest_env().items())),
        }

    async def _packages(self) -> dict[str, str]:
        """A run must have begun with those that a new Python would have now, or a skip would take an install back."""
        told = Answer((await self._machines.current.machine.call("installed")).data)
        return {"the installed packages have": told.text("digest", 64)}

    def disturb(self) -> None:
        """Something other than a cell may change the state: the next snapshots and steps are no clean run's."""
        if here := self._timeline.history.step_here:
            here.key = ""

    async def begin(self, cell: Cell) -> str:
        """Just after the snapshot before a step. Returns that step's key, if it has one."""
        await self.update()
        history, autosnapshots = self._timeline.history, self._autosnapshots
        uncounted = self._open if self._present() and not history.current else None
        here, guest, self._open = history.step_here, self._machines.current, None
        if not here or not self._outputs.is_wanted() or autosnapshots.mode == "off" or cell.repeats:
            return ""
        if not here.is_start and (not here.key or here.outcome != "ok"):
            return ""
        with contextlib.suppress(ZeishError):
            setup = self._setup(guest.machine.platform)
            if here.is_start:
                setup |= await self._packages()
                await guest.machine.call("lookups")
            if not uncounted:
                await self._workspace.begin_inputs()
            key = _digest(self._root if here.is_start else here.key, cell.code)
            record = Record("", "" if here.is_start else here.id, setup)
            self._open = _Open(key, record, cell, guest, uncounted.lookups if uncounted else _NO_LOOKUPS)
            return key
        return ""

    @property
    def is_due(self) -> bool:
        """Whether `update` has a snapshot to add."""
        current = self._timeline.history.current
        return bool(self._present() and self._open and current and current != self._open.record.snapshot)

    def _present(self) -> Step | None:
        """The open step, if it has ended and nothing else has happened since."""
        step = (
            self._open.cell.step
            if self._open and not self._open.guest.ended and self._open.guest is self._machines.guest
            else None
        )
        is_here = step and step is self._timeline.history.step_here and step.outcome != "running"
        return step if step and is_here and step.key else None

    async def update_if_due(self) -> None:
        async def update(transition: Transition) -> None:
            if self.is_due:
                await transition.stoppable(self.update())

        if self.is_due:
            with contextlib.suppress(ZeishError):  # the session is restarting, or has ended
                await self._owner.run(Turn.WAIT, update)

    async def update(self) -> None:
        """For one who has the turn."""
        if not (step := self._present()) or not (present := self._open):
            return
        record, snapshot = present.record, self._timeline.history.current or ""
        record.step, record.count = step.id, step.count
        record.doubt = (
            record.doubt or present.cell.doubt or ("it failed the last time" if step.outcome != "ok" else "")
        )
        step.key = ""  # an interrupt may come between the guest's answer and its place in the record
        try:
            record.inputs = {}
            if snapshot and not record.doubt:
                await self._read_inputs(present)
            record.snapshot, step.key = snapshot, present.key
        except ZeishError as error:
            log.info("A cell's inputs aren't known. %s", as_error(error))
            record.doubt = "what it read isn't known"
        await self._writing.wait()
        self._writing.spawn(self._timeline.files.write(f"cache {present.key}", asdict(record)))

    async def _read_inputs(self, present: _Open) -> None:
        machine, known = present.guest.machine, present.lookups
        told = Answer(answer := (await machine.call("lookups")).data)
        if told.flag("network"):
            present.record.doubt = "it used the network"
            return
        paths = told.each("paths", list)
        is_known = None not in (known["paths"], answer.get("paths")) and len(known["paths"]) < _MOST_PATHS
        present.lookups = {
            "paths": known["paths"] + paths if is_known else None,
            "folders": (known["folders"] + told.each("folders", str))[-1000:],
        }
        present.record.inputs = await self._workspace.gather_inputs(machine, present.lookups)

    async def skip(self, turn: Turn, cells: Sequence[Source]) -> Skipped:
        """Go to the state before the first cell that must run. If that is the very first, nothing changes."""
        return await self._owner.run(turn, lambda transition: self._skip(transition, cells))

    async def _skip(self, transition: Transition, cells: Sequence[Source]) -> Skipped:
        store, scope = self._runtime.store, self._timeline.scope
        await self.update()
        await self._writing.wait()
        found, why = await transition.stoppable(self._plan(cells))
        if not (last := next(filter(None, reversed(found)), None)):
            return Skipped([None] * len(found), why)
        steps: list[Step | None] = []

        def arrive(history: History, node: Node) -> None:
            steps.extend(_steps(history, cells, found))
            history.restored(node)

        try:
            async with store.releasing(await store.acquire(store.pin, last[1].snapshot)) as node:
                await self._moves.go(transition, node, arrive, "wake", not self._autosnapshots.for_cache)
                await store.call(names.add, store, Ref(scope, "auto"), node.id)  # its days begin anew
        except ZeishError as error:
            if transition.interrupted:
                raise
            if not steps:
                return Skipped([], f"the state to go on from can't be loaded ({error.cause})")
        return Skipped(steps, why)

    async def _plan(self, cells: Sequence[Source]) -> tuple[list[tuple[str, Record] | None], str]:
        """The key and the record of each cell to skip, and why the next one runs."""
        found, why = await self._unchanged(cells)
        records = [one[1] for one in found if one]
        verdicts = await self._workspace.judge_inputs([record.inputs for record in records])
        by_step, kept = (
            dict(zip((record.step for record in records), verdicts, strict=True)),
            await self._timeline.kept(),
        )
        first = ""
        for at in reversed(range(len(found))):
            if one := found[at]:
                if verdict := by_step[one[1].step]:
                    why, first = verdict, ""
                elif one[1].snapshot in kept:
                    end = next((n for n in range(at + 1, len(found)) if found[n]), len(found))
                    return found[:end], first or why
                else:
                    first = (
                        first
                        or "no snapshot is kept from after it" + f" (cell {at + 2} must: {why})" * bool(why)
                    )
        return [], first or why

    async def _unchanged(self, cells: Sequence[Source]) -> tuple[list[tuple[str, Record] | None], str]:
        """As `_plan`, going by all but the files and the snapshots."""
        setup = self._setup(await choice.platform(self._runtime)) | await self._packages()
        key, parent = self._root, ""
        found: list[tuple[str, Record] | None] = []
        for cell in cells:
            if TAG in cell.tags:
                return found, f"it has the tag `{TAG}`"
            if magic_cells.is_blank(cell.code):
                found.append(None)
                continue
            if not magic_cells.counts(cell.code):
                return found, Cell.USES_MAGIC
            kept = await self._timeline.files.read(f"cache {(key := _digest(key, cell.code))}")
            if not kept:
                return found, "it is new or changed, or hasn't run in this order"
            if (record := Record(**kept)).parent != parent:
                return found, "it hasn't run since the cell before it last did"
            if changed := next((what for what, was in record.setup.items() if setup.get(what) != was), None):
                return found, f"{changed} changed"
            if record.doubt:
                return found, record.doubt
            if not (output := await self._outputs.of(record.step)) or output["cut"]:
                return found, "its output isn't kept"
            found.append((key, record))
            parent = record.step
        return found, ""

    async def close(self) -> None:
        await self._writing.wait()


def _steps(
    history: History, cells: Sequence[Source], found: list[tuple[str, Record] | None]
) -> list[Step | None]:
    """Those that the history lacks are added."""
    steps: list[Step | None] = []
    for cell, one in zip(cells, found, strict=False):
        if not one:
            steps.append(None)
            continue
        key, record = one
        step = history.steps.get(record.step) or history.steps.add(
            Step(
                "cell", record.parent or None, record.count, cell.code[:LONGEST_CODE], cell.id, id=record.step
            )
        )
        step.key = key
        if record.snapshot and record.snapshot not in step.snapshots:
            step.add_snapshot(record.snapshot)
        steps.append(step)
    return steps
