"""A kernel's snapshots: taking them, and moving between them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from zeish_guest import wire
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.tasks import Tasks, log
from zeish_kernel.errors import SnapshotNotFound, StoreFull, ZeishError
from zeish_kernel.kernel import history, origins
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.prestart import Prestart
from zeish_kernel.kernel.session import Session
from zeish_kernel.store import memory_files, names
from zeish_kernel.store.records import Moment, Node, Ref
from zeish_kernel.store.store import new_id

if TYPE_CHECKING:
    from zeish_kernel.kernel.cells import Cell
    from zeish_kernel.kernel.kernel import Kernel

_CODE_SHOWN = 200
_GLANCE = 0.05
_MOST_GLANCES = 20


class Timeline:
    """The caller of a method that touches the machine holds the kernel's lock, as a running cell does."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._runtime = kernel.runtime
        self._store = kernel.runtime.store
        self.history = History()
        self.mode = kernel.runtime.settings.autosnapshot
        self._unsaved = False
        self._leaving = Tasks()
        self._awaited = asyncio.Event()
        self._prestart = Prestart(self._runtime, self._leaving)
        self._chores = Tasks()
        self._chores_due: list[Node | None] = []

    @property
    def scope(self) -> str:
        return self._kernel.scope

    def cell_began(self, cell: Cell) -> None:
        if cell.is_step:
            cell.before, self.history.current = self.history.current, None
            self._unsaved = True
        else:
            self._prestart.guess(cell.code, self.scope)

    def cell_ended(self, cell: Cell) -> None:
        self._prestart.drop()
        if cell.is_step and cell.exchange:
            cell.is_step = False
            self.history.step(cell.before)

    @property
    def wants_snapshot(self) -> bool:
        return self.mode != "off" and self._unsaved and not self.history.current and self._kernel.running

    def arm(self) -> None:
        """The state has no snapshot, although no cell has run since the last chance to take one."""
        self._unsaved = True

    async def autosnapshot(self) -> None:
        if not self.wants_snapshot:
            return
        self._unsaved = False
        try:
            self.history.current = (await self.save([Ref(self.scope, "auto")])).id
        except ZeishError as error:
            if self._kernel.running:
                self._kernel.cells.say(
                    f"No automatic snapshot was taken, so %undo can't come back here. {error}"
                )

    async def snapshot(
        self, name: str | None = None, message: str = "", cell: Cell | None = None
    ) -> tuple[str, Node]:
        """Save the machine under a name, from inside `cell` if there is one."""
        name = names.unused(self._store, self.scope) if name is None else names.check(name)
        node = await self.save([Ref(self.scope, "name", name)], message, cell)
        if not cell or not cell.is_step or history.ends_with_snapshot(cell.code):
            self.history.current = node.id
        self.tidy(node)
        return name, node

    async def save(self, refs: Sequence[Ref], message: str = "", cell: Cell | None = None) -> Node:
        """A snapshot with these references. It is pinned until the machine's next."""
        if refs:
            self.check_quota()
        session = self._kernel.session
        node = await session.machine.snapshot(lambda: self._moment(session, cell, message), refs)
        if refs:  # a fork tidies when its clones have ended
            self.tidy()
        return node

    def check_quota(self) -> None:
        quota = self._runtime.settings.snapshot_quota
        if names.stored_bytes(self._store) >= quota and (
            sum(entry.bytes for entry in names.entries(self._store, self.scope)) >= quota
        ):
            raise StoreFull(
                f"These snapshots have reached their {format_size(quota)}",
                "remove some with `%snapshots rm NAME`, or raise the `snapshot_quota` setting",
            )

    def _moment(self, session: Session, cell: Cell | None, message: str = "") -> Moment:
        cells = self._kernel.cells
        count, code = (
            (cell.count, cell.code) if cell and cell.is_step else (cells.last_count, cells.last_code)
        )
        facts: dict[str, Any] = {"count": count, "code": code.strip()[:_CODE_SHOWN], "message": message}
        return session.moment(cell.request.id if cell else "", **facts)

    async def settle(self) -> None:
        """Wait until every machine that was left has become its snapshot."""
        self._awaited.set()
        await self._leaving.wait()

    async def resolve(self, name: str) -> Node:
        """A snapshot of this scope, pinned. One that was kept on a cluster's node is brought home."""
        node = await self._find(name)
        if node.disk:  # `transfer.is_away`, without that module's imports on every restore
            return node
        from zeish_kernel.cluster.kept import bring_home

        cell = self._kernel.cells.current
        on_interrupt = cell.on_interrupt if cell else None
        try:
            fetching = bring_home(self._runtime, node)
            home: Node = await (cell.interruptibly(fetching) if cell and cell.exchange else fetching)
        except BaseException:
            self._store.unpin(node)
            raise
        finally:
            if cell:
                cell.on_interrupt = on_interrupt
        return home

    async def _find(self, name: str) -> Node:
        with contextlib.suppress(SnapshotNotFound):
            return names.resolve(self._store, self.scope, name)
        await self.settle()
        return names.resolve(self._store, self.scope, name)

    async def restore(self, node: Node, cell: Cell | None = None) -> None:
        """Go on as a copy of `node`, whose pin this takes. A failure leaves the machine as it was."""
        left = await self._switch(node, cell)
        if cell:
            self.cell_ended(cell)
        self.history.step(left)
        self.history.current = node.id

    async def undo(self, steps: int, cell: Cell) -> Node:
        await self.settle()
        node = self._store.pin(self.history.undo_target(steps, self._exists))
        self.history.undone(steps, await self._switch(node, cell))
        cell.is_step = False
        return node

    async def redo(self, cell: Cell) -> Node:
        await self.settle()
        node = self._store.pin(self.history.redo_target(self._exists))
        self.history.redone(await self._switch(node, cell))
        cell.is_step = False
        return node

    def _exists(self, state: str) -> bool:
        return names.reachable(self._store, self.scope, state) or state == self._runtime.settings.snapshot

    async def _switch(self, node: Node, cell: Cell | None) -> str | None:
        """Start the new machine beside the old, then swap. Returns the id that the old one's state will have."""
        kernel = self._kernel
        old, known = kernel.session, set(kernel.frontend.comms)
        try:
            if cell and cell.is_step:
                await kernel.workspace.after_cell(old.machine, kernel.cells.say)
            session, alive = await self._wake(node, known)
        finally:
            self._store.unpin(node)
        try:
            await kernel.frontend.rebuild_subshells(session)
        except BaseException:
            await session.machine.stop()
            raise
        # A program that restores has no %undo to come back with.
        left = new_id() if cell else None
        self._awaited.clear()
        self._leaving.spawn(self._leave(old, self._moment(old, cell), left))
        old.silence()
        kernel.adopt(session)
        if cell and cell.exchange:
            cell.replaced_machine = True
            content = {"status": "ok", "execution_count": cell.count, "user_expressions": {}, "payload": []}
            cell.exchange.end(cell.request.reply(content))
        old.abandon()
        kernel.cells.last_count, kernel.cells.last_code = (
            node.manifest.moment.count,
            node.manifest.moment.code,
        )
        await kernel.frontend.close_comms(known, alive)
        return left

    async def _wake(self, node: Node, comms: set[str]) -> tuple[Session, object]:
        kernel = self._kernel
        if not node.memory:
            return await origins.boot(self._runtime, kernel.workspace, node, heir=kernel.key), []
        extra: dict[str, Any] = {"comms": list(comms)}
        blobs: list[bytes] = []
        if attachment := self._store.attachment(node):
            extra["results"], blobs = wire.decode(attachment)
        reason = "new" if node.manifest.moment.taken == "template" else "restore"
        session, reply = await origins.load(
            self._runtime,
            kernel.workspace,
            node,
            reason,
            extra,
            *blobs,
            heir=kernel.key,
            prepare=kernel.listen,
            started=await self._prestart.take(node, kernel.key),
        )
        return session, reply.data.get("comms")

    async def _leave(self, old: Session, moment: Moment, node_id: str | None) -> None:
        """Keep a replaced machine's state. The user's next cell doesn't wait for this."""
        try:
            old.machine.disinherit()
            if node_id:
                await self._lull()
                await old.machine.snapshot(lambda: moment, [Ref(self.scope, "auto")], node_id)
        except ZeishError as error:
            self._kernel.cells.say(f"The state before the restore couldn't be kept for %undo. {error}")
        finally:
            await old.machine.stop()
        self.tidy()

    async def _lull(self) -> None:
        """Give way to the cells that follow, for a second at most."""
        cells = self._kernel.cells
        for _ in range(_MOST_GLANCES):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._awaited.wait(), _GLANCE)
            if self._awaited.is_set() or not (cells.current or cells.waiting):
                return

    def tidy(self, likely: Node | None = None) -> None:
        """Off the timed path: fsync, collect, and have the memory file of a `likely` next target ready."""
        self._chores_due.append(likely)
        if len(self._chores_due) == 1:
            self._chores.spawn(self._do_chores())

    async def _do_chores(self) -> None:
        while self._chores_due:
            await asyncio.sleep(0.05)
            due = len(self._chores_due)
            likely = next(filter(None, reversed(self._chores_due)), None)
            try:
                await asyncio.to_thread(self._chore, likely)
            except (ZeishError, OSError) as error:
                log.warning("The store wasn't tidied: %s", error)
            del self._chores_due[:due]

    def _chore(self, likely: Node | None) -> None:
        from zeish_kernel.store import gc

        settings = self._runtime.settings
        if likely:
            with contextlib.suppress(SnapshotNotFound, OSError):  # it is only a cache
                self._store.pin(likely.id)
                try:
                    memory_files.prepare(self._store, likely)
                finally:
                    self._store.unpin(likely)
        gc.evict(self._store, self.scope, gc.Budget(settings.autosnapshot_count, settings.autosnapshot_size))
        gc.collect(self._store)

    async def close(self) -> None:
        await self.settle()
        await self._chores.wait()
