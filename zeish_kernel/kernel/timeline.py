"""A session's steps and snapshots. It knows no Jupyter message."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import cached_property

from zeish_kernel.base.sizes import format_size
from zeish_kernel.errors import SnapshotNotFound, StoreFull
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.machine_slot import MachineSlot
from zeish_kernel.kernel.steps import LONGEST_CODE, Step
from zeish_kernel.kernel.upkeep import Upkeep
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.step_files import StepFiles


class Timeline:
    """Only a transition saves the machine, or moves the history to another state."""

    def __init__(
        self, runtime: Runtime, scope: str, machines: MachineSlot, say: Callable[[str], None], key: str
    ) -> None:
        self.scope = scope
        self.history = History()
        self.step: Step | None = None
        """The cell that is changing the machine."""
        self.saved_at = time.monotonic()
        """When the machine last was as a snapshot has it."""
        self.watchers: list[Callable[[], None]] = []
        """Each hears that the history or the snapshots may have changed."""
        self.upkeep = Upkeep(runtime, say, self.changed, lambda: self.history.undo_targets, key)
        self._store = runtime.store
        self._settings = runtime.settings
        self._machines = machines

    @cached_property
    def files(self) -> StepFiles:
        """Once it has its scope."""
        return StepFiles(self._store, self.scope)

    def changed(self) -> None:
        for watcher in self.watchers:
            watcher()

    def record(self) -> None:
        """Every change to the history ends with this, so that a kill never leaves an older one."""
        self._machines.note.write(self.history)
        self.changed()

    def begin_step(self, code: str, cell: str) -> Step:
        """The machine is about to change."""
        if not self.step:
            self.step = Step("cell", code=code[:LONGEST_CODE], cell=cell, outcome="running")
            self.history.add(self.step)
            self.record()
        return self.step

    def end_step(self) -> None:
        self.step = None
        self.record()

    def variables_lost(self) -> None:
        """Outside a step that is a step of its own, so that %undo brings them back."""
        self.history.variables_lost()
        self.record()

    async def save(
        self, refs: Sequence[Ref], message: str = "", *, exact: bool = True, tidy: bool = True
    ) -> Node:
        """Pinned until the machine's next. Unless it is `exact`, the step under way may still change the state."""
        if not refs:  # its taker tidies when it has done with it
            return await self._machines.save(refs, message)
        await self.check_quota()
        here, self.upkeep.saving_since = self.history.here, time.time()
        try:
            node = await self._machines.save(refs, message)
        finally:
            self.upkeep.saving_since = None
        if self.step and not exact:
            moment = node.manifest.moment
            self.history.steps.add(
                Step("snapshot", self.step.parent, moment.count, moment.code, snapshots=[node.id])
            )
        elif self.history.here is here:  # else Python has died meanwhile, perhaps before the snapshot
            self.history.saved(node.id)
        self.saved_at = time.monotonic()
        self.record()
        if tidy:
            self.tidy()
        return node

    async def check_quota(self) -> None:
        quota = self._settings.snapshot_quota
        if await self._store.call(names.has_reached, self._store, self.scope, quota):
            raise StoreFull(
                f"These snapshots have reached their {format_size(quota)}",
                "remove some with `%snapshots rm NAME`, or raise the `snapshot_quota` setting",
            )

    async def settle(self) -> None:
        """Wait until the state that the last move left has been saved."""
        await self._machines.settle()

    async def entries(self) -> list[names.Entry]:
        await self.settle()
        return await self._store.call(names.entries, self._store, self.scope)

    async def kept(self) -> set[str]:
        """The ids of the snapshots that it can go to."""
        await self.settle()
        ids = await self._store.call(names.reachable, self._store, self.scope)
        return ids | {self._settings.snapshot} - {""}

    async def remove(self, name: str) -> int:
        """Returns how many snapshots went with the name."""
        await self.settle()
        count = await self._store.call(names.remove, self._store, self.scope, name)
        self.tidy()
        return count

    async def resolve(self, name: str) -> Node:
        """A snapshot of this scope, pinned."""
        store = self._store
        with contextlib.suppress(SnapshotNotFound):
            return await store.acquire(names.resolve, store, self.scope, name)
        await self.settle()
        return await store.acquire(names.resolve, store, self.scope, name)

    def tidy(self, likely: Node | None = None) -> None:
        """Off the timed path: fsync, collect, and have the memory file of a `likely` next target ready."""
        self.upkeep.tidy(self.scope, likely)
