"""What a notebook or a sandbox holds: a machine, its timeline, its workspace and its code contexts."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Protocol

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import Tasks, log
from zeish_kernel.errors import MachineError, RequestRefused, ZeishError
from zeish_kernel.kernel import handover, magic_cells, origins, templates
from zeish_kernel.kernel.cell import Cell, State
from zeish_kernel.kernel.cell_hooks import TimelineHooks, WorkspaceHooks
from zeish_kernel.kernel.contexts import Contexts
from zeish_kernel.kernel.execution import field_of
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.kernel import KernelExited, KernelStopped
from zeish_kernel.kernel.machine_slot import MachineSlot
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.spares import Spares
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.link import Reply
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings
from zeish_kernel.store import scopes
from zeish_kernel.store.records import Moment, Node
from zeish_kernel.workspace import Workspace

Magics = Callable[["Session", Cell, Reply], Awaitable[Reply | None]]
"""Serves the request of a running cell's magic. With None, it has replaced the machine."""


class Ports(Protocol):
    """Carries a browser on the user's computer to ports of the session's machine."""

    async def forward(self, port: int) -> tuple[str, str]:
        """The link, and the command that makes it work from another computer."""

    async def stop_forwarding(self, port: int) -> None: ...


@dataclass(frozen=True)
class Cures:
    """How a front's users go on. By default, a notebook's."""

    dead_machine: str = "restart the kernel. Its disk and its snapshots are kept"
    broken_python: str = "go back with `%undo` or `%restore NAME`, or start afresh with `%vm reset`"


class Session:
    """Call `start` once and `shutdown` once. Its default context takes requests as soon as it is made."""

    def __init__(
        self,
        runtime: Runtime,
        magics: Magics,
        *,
        key: str = "",
        scope: str = "",
        cures: Cures | None = None,
        workspace: Workspace | None = None,
        spares: Spares | None = None,
    ) -> None:
        """A session with the `key` of one that was restarted takes over its disk and its undo history."""
        self.runtime = runtime
        self.ended: ZeishError | None = None
        """Why its machine is gone."""
        self.finished: asyncio.Future[ZeishError] = asyncio.get_running_loop().create_future()
        """Set when it has ended, and every request has had its answer."""
        self.template = ""
        """The id of the one that it started from, if any."""
        self._spares = spares
        self._key = key
        self._magics = magics
        self._cures = cures or Cures()
        self.tasks = Tasks()
        """Work that ends by itself once the contexts have closed."""
        self._death: MachineError | None = None
        """Why its machine died, without the advice to restart."""
        self._inherited = self._built_template = False
        self._stuck = False
        """Its processes didn't end when they were told to."""
        self._closing: asyncio.Task[None] | None = None
        self.ports: Ports | None = None
        """A notebook's front sets it."""
        self.builds = 0
        """How many images its guest has had built."""
        self.kept: set[str] = set()
        """The kept packages that its machine has had."""
        self.fork_tables: dict[str, Json] = {}
        """The last forks' results as the panel shows them, by id."""
        self.workspace = workspace or Workspace(runtime)
        self.contexts = Contexts(
            lambda say: WorkspaceHooks(self.workspace, lambda: self._machines.current, say),
            runtime.notices,
            self._cures.broken_python,
        )
        self.default = self.contexts.default
        self._machines = MachineSlot(
            runtime, self.workspace, self.contexts, key, self._adopted, lambda: self.timeline.tidy()
        )
        scope = scope or runtime.settings.snapshot_scope
        self.timeline: Timeline = Timeline(
            runtime.store, runtime.settings, scope, self._machines, self.default.say, key
        )
        self.default.hooks = TimelineHooks(
            self.workspace, self._machines, self.timeline, self.default.say, self._serve_lone_magic
        )

    @property
    def running(self) -> bool:
        return bool(self._machines.guest) and not self.ended

    @property
    def guest(self) -> Guest:
        """The present machine's, once started."""
        return self._machines.current

    @property
    def machine(self) -> Machine:
        return self.guest.machine

    async def start(self, origin: Node | None = None, *, boot: bool = False) -> None:
        """Start from the settings, or as a clone of a pinned node. After a failure each cell shows it.

        With `boot` it takes only the node's disk.
        """
        try:
            self.workspace.check()
            if not self.timeline.scope:
                store, place = self.runtime.store, self.runtime.notebook or self.runtime.folder
                self.timeline.scope = await store.call(scopes.of_path, store, place)
            self._machines.adopt(await self._resume() or await self._load(origin, boot))
            self.timeline.record()
            if self._inherited:  # from here on it is out of date
                await self.timeline.protect_undo()
                await self.runtime.store.call(handover.forget, self.runtime.store, self._key)
            if self._inherited or self._built_template:
                self.timeline.tidy()
        except ZeishError as error:
            self.contexts.close(error)
            raise
        except BaseException as error:
            self.contexts.close(MachineError(f"The kernel didn't start ({error!r})", "run `zeish doctor`"))
            raise
        self.default.open()
        self.default.slot.start_unasked()

    async def _resume(self) -> Guest | None:
        runtime, store = self.runtime, self.runtime.store
        node, note = await asyncio.to_thread(handover.receive, store, self._key)
        self._inherited = bool(node or note)
        if note:
            self.timeline.history = History.loads(note.history)
            if note.last_words:
                runtime.notify(f"This kernel has been restarted. {note.last_words}")
        if self._inherited:
            self.timeline.variables_lost()
        if not node:
            return None
        async with store.releasing(node):
            return await handover.resume(runtime, self.workspace, node, note, self.timeline.scope)

    async def _load(self, origin: Node | None, boot: bool) -> Guest:
        runtime, store, began = self.runtime, self.runtime.store, time.time()

        async def start(node: Node, spare: Guest | None = None) -> Guest:
            if boot or not node.memory:
                guest = await origins.boot(runtime, self.workspace, node)
            else:
                reason = "clone" if origin else "new"
                guest, _ = await origins.load(runtime, self.workspace, node, reason, started=spare)
            if not self._inherited:
                self.timeline.history.saved(node.id)
            else:  # the old disk is gone, so this state doesn't follow from the last
                self.timeline.history.here = self.timeline.history.place_of(node)
            return guest

        async def start_new(template: Node) -> Guest:
            self.template, self._built_template = template.id, template.created >= began
            if self._spares and runtime.settings.spares:
                try:
                    if spare := await self._spares.claim(runtime, template):
                        return await start(template, spare)
                except MachineError as error:  # no reason to think that the template is at fault
                    log.warning("A spare has died, so a new machine is started. %s", error)
            return await start(template)

        if not (saved := origin.id if origin else runtime.settings.snapshot):
            return await templates.from_template(runtime, start_new)
        async with store.releasing(await store.acquire(store.pin, saved)) as node:
            return await start(node)

    def _adopted(self, guest: Guest) -> None:
        def ended(error: MachineError) -> None:
            if guest is self._machines.guest:
                self._death = self._death or (None if self.ended else error)
                self._end(error.with_cure(self._cures.dead_machine))

        guest.handler, guest.on_end = self._serve_magic, ended
        if guest.ended:
            ended(guest.ended)

    async def _serve_magic(self, request: Reply) -> Reply | None:
        cell = self.default.current
        if not self.runtime.settings.magics:
            raise RequestRefused(
                "Magics are off in this sandbox", "turn on the `magics` setting to allow them"
            )
        if not cell or cell.state is not State.RUNNING or (cell.pending and cell.pending.ended.is_set()):
            raise RequestRefused(
                "This magic works only in a cell, not in a callback", "run it in a cell of its own"
            )
        async with cell.serving:
            return await self._magics(self, cell, request)

    async def _serve_lone_magic(self, cell: Cell) -> bool:
        """Going back must work when no Python starts, which is when it is needed most."""
        request = magic_cells.rescue_request(cell.code)
        if not request or not self.runtime.settings.magics:
            return False
        cell.state = State.RUNNING
        if answer := await self._magics(self, cell, Reply(request, [])):
            await self.default.frontend.show(field_of(answer.data, "show"), cell.request)
        return True

    def _end(self, error: ZeishError) -> None:
        async def finish() -> None:
            await self.default.drained()
            if not self.finished.done():
                self.finished.set_result(error)

        if not self.ended:
            self.ended = error
            self.contexts.close(error)
            self.tasks.spawn(finish())

    async def restart(self) -> bool:
        """Restart Kernel, in this machine: only the disk is kept. Returns whether that could be done."""
        if not self.running or not self.guest.supervises:
            return False
        try:
            await self._end_processes(KernelStopped("The kernel has been restarted."))
        except (ZeishError, TimeoutError) as error:
            log.warning("The kernel's processes weren't all ended, so its machine will be. %s", error)
            self._stuck = True
            return False
        self.timeline.set_mode(self.runtime.settings.autosnapshot)
        self.default.slot.start_unasked()
        return True

    async def is_current(self) -> bool:
        """Whether a new session with the same settings would have a machine like this one, and the same files."""
        if not self.running or not self.workspace.check() or not self.machine.network.follows_host():
            return False
        return not await handover.needs_boot(self.runtime, self.machine.platform)

    async def _end_processes(self, reason: KernelStopped) -> None:
        """Give `atexit` and open files their chance, end all that is left, and take the last files out."""
        async with asyncio.timeout(patience(20)):
            if not (cell := self.default.current) or cell.state is State.FINISHING:
                await self.default.after_cell()  # a snapshot that is being taken is what %undo returns to
            guest = self.guest
            await self.contexts.stop_kernels(reason)
            await self.default.after_cell()
            if guest is not self.guest:  # that cell was a %restore
                await self.contexts.stop_kernels(reason)
            if self.guest.supervises:
                await self.guest.stop_all()
            await self.workspace.after_cell(self.machine, log.warning)

    async def shutdown(self, *, restart: bool = False, following: Settings | None = None) -> None:
        """End the machine. With `restart` it is left for the next session of the same key, which has `following`."""
        self._closing = self._closing or asyncio.create_task(
            self._shutdown(restart and bool(self._key), following)
        )
        await asyncio.shield(self._closing)

    async def _shutdown(self, restart: bool, following: Settings | None) -> None:
        store, died = self.runtime.store, self._death
        reason = KernelStopped("The kernel has been shut down.")
        self._end(reason)
        try:
            if self._machines.guest:
                saved = False
                try:
                    saved = await self._wind_down(reason, restart, following)
                finally:
                    await self.machine.stop(handover.ref(self._key) if restart and not saved else None)
        except (ZeishError, OSError) as error:
            log.warning("The kernel's disk is left in its folder, for the restart. %s", error)
        finally:
            await self.contexts.finish()
            await self.tasks.wait()
            await self.workspace.close()
            await self.timeline.close(restart=restart)
        if restart and self._machines.guest:
            self.timeline.variables_lost()
            expected = self.default.explained or (isinstance(died, KernelExited) and died.clean)
            last_words = str(died) if died and not expected else ""
            note = handover.Note(self.timeline.history.dumps(), self.runtime.settings.image, last_words)
            await store.call(handover.leave, store, self._key, note)
        elif self._key and not restart:
            await store.call(handover.forget, store, self._key)

    async def _wind_down(self, reason: KernelStopped, restart: bool, following: Settings | None) -> bool:
        """Let Python finish, if anything that it writes would be kept. Returns whether the machine was saved."""
        if not restart and not self.workspace.in_use:
            return False
        machine, following = self.machine, following or self.runtime.settings
        try:
            if self._stuck:
                raise TimeoutError
            await self._end_processes(reason)
            if restart and self.guest.supervises and following.image == self.runtime.settings.image:
                runtime = replace(self.runtime, settings=following)
                if not await handover.needs_boot(runtime, machine.platform):
                    await machine.snapshot(Moment, [handover.ref(self._key)])
                    return True
        except TimeoutError:
            log.warning("The kernel didn't finish in time, so its last files may not have come out.")
        except ZeishError as error:
            log.info("The kernel wasn't wound down. %s", error)
        if restart:
            with contextlib.suppress(ZeishError):
                await machine.call("sync", seconds=20)
        return False
