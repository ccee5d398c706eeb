"""A session's snapshots and steps: taking them, and moving between them. It knows no Jupyter message."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Sequence
from typing import Protocol

from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.tasks import as_error
from zeish_kernel.errors import SnapshotNotFound, StoreFull
from zeish_kernel.kernel.history import History, Route
from zeish_kernel.kernel.steps import LONGEST_CODE, Step
from zeish_kernel.kernel.upkeep import Upkeep
from zeish_kernel.settings import Settings
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store, new_id


class Subject(Protocol):
    """The machine whose timeline it is."""

    async def save(self, refs: Sequence[Ref], message: str) -> Node:
        """A snapshot with these references. It is pinned until the next."""

    async def switch(self, node: Node, keep_as: tuple[str, Ref] | None) -> None:
        """Go on as a copy of a pinned node, or fail and change nothing.

        With `keep_as`, the state that is left becomes a snapshot with that id and reference, by the next `settle`.
        """

    async def settle(self) -> None: ...

    def record(self, history: History) -> None:
        """Keep the history that a restart should have, if this process were killed now."""


FindRoute = Callable[[History, Container[str]], Route]
"""Finds a way back, given the ids of the snapshots that exist."""


class Timeline:
    """Whoever saves or switches the machine has the default context's turn, as its running cell does."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        scope: str,
        subject: Subject,
        say: Callable[[str], None],
        key: str = "",
    ) -> None:
        self.scope = scope
        self.history = History()
        self.mode = settings.autosnapshot
        self._store = store
        self._settings = settings
        self._subject = subject
        self._say = say
        self.watchers: list[Callable[[], None]] = []
        """Each hears that the history or the snapshots may have changed."""
        self._upkeep = Upkeep(store, settings, say, self.changed, lambda: self.history.undo_targets, key)
        self._step: Step | None = None
        self._unsaved = False

    @property
    def in_step(self) -> bool:
        return self._step is not None

    def changed(self) -> None:
        for watcher in self.watchers:
            watcher()

    def record(self) -> None:
        """Every change to the history ends with this, so that a kill never leaves an older one."""
        self._subject.record(self.history)
        self.changed()

    def begin_step(self, code: str = "", cell: str = "") -> Step:
        """The machine is about to change."""
        if not self._step:
            self._step = Step("cell", code=code[:LONGEST_CODE], cell=cell, outcome="running")
            self.history.add(self._step)
            self._unsaved = True
            self.record()
        return self._step

    def end_step(self) -> None:
        self._step = None
        self.record()

    def variables_lost(self) -> None:
        """Outside a step that is a step of its own, so that %undo brings them back."""
        self.history.variables_lost()
        self._unsaved = True
        self.record()

    @property
    def wants_snapshot(self) -> bool:
        return self.mode != "off" and self._unsaved and not self.history.current

    def set_mode(self, mode: str) -> None:
        """If the state has no snapshot, the new mode takes one although no cell has run."""
        self.mode, self._unsaved = mode, True

    async def autosnapshot(self) -> None:
        if not self.wants_snapshot:
            return
        self._unsaved = False
        try:
            node = await self.save([Ref(self.scope, "auto")])
            if not self._unsaved:  # else Python has died meanwhile, perhaps before the snapshot
                self.history.saved(node.id)
                self.record()
        except Exception as failure:
            error = as_error(failure)
            self._say(f"No automatic snapshot was taken, so %undo can't come back here. {error}")

    async def snapshot(
        self, name: str | None, message: str = "", *, ends_step: bool = True
    ) -> tuple[str, Node]:
        """Save the machine under a name. Unless that `ends_step`, a step under way may still change it."""
        name = (
            await self._store.call(names.unused, self._store, self.scope)
            if name is None
            else names.check(name)
        )
        return name, await self.mark(
            [Ref(self.scope, "name", name)], message, exact=ends_step or not self._step
        )

    async def mark(self, refs: Sequence[Ref], message: str = "", *, exact: bool = True) -> Node:
        """Take a snapshot that is likely to be restored."""
        node = await self.save(refs, message)
        if exact:
            self.history.saved(node.id)
        elif self._step:  # it has only a part of that step
            moment = node.manifest.moment
            self.history.steps.add(
                Step("snapshot", self._step.parent, moment.count, moment.code, snapshots=[node.id])
            )
        self.record()
        self.tidy(node)
        return node

    async def save(self, refs: Sequence[Ref], message: str = "") -> Node:
        """A snapshot with these references. It is pinned until the machine's next."""
        if refs:
            await self.check_quota()
        node = await self._subject.save(refs, message)
        if refs:  # a fork tidies when its clones have ended
            self.tidy()
        return node

    async def check_quota(self) -> None:
        quota = self._settings.snapshot_quota
        if await self._store.call(names.has_reached, self._store, self.scope, quota):
            raise StoreFull(
                f"These snapshots have reached their {format_size(quota)}",
                "remove some with `%snapshots rm NAME`, or raise the `snapshot_quota` setting",
            )

    async def entries(self) -> list[names.Entry]:
        await self._subject.settle()
        return await self._store.call(names.entries, self._store, self.scope)

    async def remove(self, name: str) -> int:
        """Returns how many snapshots went with the name."""
        await self._subject.settle()
        count = await self._store.call(names.remove, self._store, self.scope, name)
        self.tidy()
        return count

    async def resolve(self, name: str) -> Node:
        """A snapshot of this scope, pinned."""
        store = self._store
        with contextlib.suppress(SnapshotNotFound):
            return await store.acquire(names.resolve, store, self.scope, name)
        await self._subject.settle()
        return await store.acquire(names.resolve, store, self.scope, name)

    async def restore(self, node: Node, *, undoable: bool = True) -> None:
        """Go on as a copy of `node`, whose pin this takes. A failure leaves the machine as it was."""
        await self._switch(node, undoable)
        self.history.restored(node)
        self.record()

    async def settle(self) -> None:
        """Wait until the state that the last move left has been saved."""
        await self._subject.settle()

    async def kept(self) -> set[str]:
        """The ids of the snapshots that it can go to."""
        await self._subject.settle()
        ids = await self._store.call(names.reachable, self._store, self.scope)
        return ids | {self._settings.snapshot} - {""}

    async def route(self, find: FindRoute) -> Route:
        return find(self.history, await self.kept())

    async def undo(self, route: Route) -> None:
        """Go to a route's snapshot. Its cells are the caller's to run."""
        node = await self._store.acquire(self._store.pin, str(route.place.snapshot))
        await self._switch(node, True)
        self.history.undone(route, node)
        self.record()

    async def redo(self) -> None:
        node = await self._store.acquire(self._store.pin, self.history.redo_target(await self.kept()))
        await self._switch(node, True)
        self.history.redone(node)
        self.record()

    async def _switch(self, node: Node, keep: bool) -> None:
        left = new_id() if keep else None
        try:
            await self._subject.switch(node, (left, Ref(self.scope, "auto")) if left else None)
        finally:
            self._upkeep.unpin(node)
        self.history.saved(left)
        self._step = None

    def tidy(self, likely: Node | None = None) -> None:
        """Off the timed path: fsync, collect, and have the memory file of a `likely` next target ready."""
        self._upkeep.tidy(self.scope, likely)

    async def protect_undo(self) -> None:
        await self._upkeep.protect_undo()

    async def close(self, *, restart: bool = False) -> None:
        await self._subject.settle()
        await self._upkeep.close(restart=restart)
