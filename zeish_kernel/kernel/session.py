"""What a notebook or a sandbox holds: a machine, its timeline, its workspace and its code contexts."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from zeish_kernel.base.control import Target
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import Tasks, log, to_the_end
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel import handover, unsent
from zeish_kernel.kernel.autosnapshots import Autosnapshots
from zeish_kernel.kernel.cache import Cache
from zeish_kernel.kernel.cell import Cell, State
from zeish_kernel.kernel.cell_hooks import TimelineHooks, WorkspaceHooks
from zeish_kernel.kernel.contexts import Contexts
from zeish_kernel.kernel.first_machine import FirstMachine
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.kernel import KernelStopped
from zeish_kernel.kernel.machine_slot import MachineSlot
from zeish_kernel.kernel.magic_requests import MagicRequests
from zeish_kernel.kernel.moves import Moves
from zeish_kernel.kernel.owner import Owner, Phase, Transition, Turn
from zeish_kernel.kernel.resuming import Resuming
from zeish_kernel.kernel.sleep import Sleep
from zeish_kernel.kernel.spares import Spares
from zeish_kernel.kernel.step_outputs import StepOutputs
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.link import Reply
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings
from zeish_kernel.store import scopes
from zeish_kernel.store.records import Moment, Node, Ref
from zeish_kernel.workspace import Workspace

Magics = Callable[["Session", Cell, Reply], Awaitable[Reply | None]]
"""Serves the request of a running cell's magic. With None, it has replaced the machine."""
_FINISH_SECONDS = 120
"""How long a restart or the end waits for a transition that has committed."""
_EXIT_SECONDS = 20
_STOP_SECONDS = 2
_MOMENT_SECONDS = 0.5


@dataclass(frozen=True)
class Cures:
    """How a front's users go on. By default, a notebook's."""

    dead_machine: str = "restart the kernel. Its disk and its snapshots are kept"
    broken_python: str = "go back with `%undo` or `%restore NAME`, or start afresh with `%vm reset`"


class Session:
    """Call `start` once and `shutdown` once. Its default context takes requests as soon as it is made.

    Its transitions are its snapshots, `pause`, `restart`, `shutdown`, the `moves`, `resuming` and `sleep`.
    """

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
        runtime.identity = key or runtime.identity
        self.finished: asyncio.Future[ZeishError] = asyncio.get_running_loop().create_future()
        """Set when it has ended, and every request has had its answer."""
        self.template = ""
        """The id of the one that it started from, if any."""
        self._spares = spares
        self._key = key
        self._cures = cures or Cures()
        self._tasks = Tasks()
        self._closing: asyncio.Task[None] | None = None
        self._has_unsent_files = False
        self._is_paused = False
        self.workspace = workspace or Workspace(runtime)
        self.contexts = Contexts(
            lambda say: WorkspaceHooks(self.workspace, lambda: self.guest, say),
            runtime.notices,
            self._cures.broken_python,
        )
        context = self.default = self.contexts.default
        self.say = context.say
        owner = self._owner = Owner(self.contexts)
        note = handover.LiveNote(key, runtime.settings.image)
        machines = self._machines = MachineSlot(
            self.contexts, note, self._adopted, lambda: self.timeline.tidy()
        )
        self.timeline: Timeline = Timeline(
            runtime, scope or runtime.settings.snapshot_scope, machines, self.say, key
        )
        self.moves = Moves(runtime, owner, self.timeline, machines, context, self.workspace)
        self.autosnapshots = Autosnapshots(
            runtime.settings.autosnapshot, owner, self.timeline, machines, self.say
        )
        timeline, autosnapshots = self.timeline, self.autosnapshots
        self.resuming = Resuming(runtime, owner, timeline, self.moves, autosnapshots, key)
        self.sleep = Sleep(runtime, owner, timeline, machines, context, self.workspace, autosnapshots, key)
        self.outputs = StepOutputs(
            context, timeline, lambda: autosnapshots.attended and runtime.settings.magics
        )
        self.cache = Cache(
            runtime, owner, timeline, machines, self.moves, self.workspace, autosnapshots, self.outputs
        )
        self._requests = MagicRequests(
            runtime, context, machines, self.workspace, self.resuming, self._tasks, partial(magics, self)
        )
        context.hooks = TimelineHooks(
            self.workspace, machines, timeline, autosnapshots, self.cache, context, self._requests.instead
        )

    @property
    def running(self) -> bool:
        return self._owner.phase in (Phase.RUNNING, Phase.RESTARTING)

    @property
    def is_at_work(self) -> bool:
        """Whether it moves files or is being saved, which an end must wait for however long it takes."""
        return self.workspace.is_moving_files or self.timeline.upkeep.saving_since is not None

    @property
    def ended(self) -> ZeishError | None:
        """Why its machine is gone."""
        return self._owner.ended

    @property
    def guest(self) -> Guest:
        """The present machine's, once started."""
        return self._machines.current

    @property
    def machine(self) -> Machine:
        return self.guest.machine

    @property
    def history(self) -> History:
        return self.timeline.history

    def target(self, role: str) -> Target:
        """As its user's other processes see it."""
        runtime, guest = self.runtime, self._machines.guest
        machine = guest.machine.id if guest and not self.sleep.is_asleep else ""
        return Target(
            runtime.identity, runtime.label, role, machine, self.timeline.scope, self.workspace.root
        )

    async def start(self, origin: Node | None = None, *, boot: bool = False) -> None:
        """Start from the settings, or as a clone of a pinned node. After a failure each cell shows it.

        With `boot` it takes only the node's disk.
        """
        store, timeline = self.runtime.store, self.timeline
        first = FirstMachine(self.runtime, self.workspace, timeline)
        try:
            self.workspace.check()
            if not timeline.scope:
                timeline.scope = await store.call(
                    scopes.of_path, store, self.runtime.notebook or self.runtime.folder
                )
            # Sandboxes and consoles may share a scope, and one's undo must spare another's files.
            has_own_scope = self._key and (self.runtime.notebook or self.runtime.settings.snapshot_scope)
            self.workspace.owner = (
                timeline.scope if has_own_scope else self._key or self.workspace.owner or self.runtime.label
            )
            self._machines.note.scope = timeline.scope if self.workspace.in_use else ""
            guest = await first.resume(self._key) or await first.load(origin, boot, self._spares)
            self._owner.phase, self.template = Phase.RUNNING, first.template.id if first.template else ""
            self._machines.adopt(guest)
            await self.resuming.start(fresh=not first.inherited)
            timeline.record()
            if first.inherited:  # from here on it is out of date
                await timeline.upkeep.protect_undo()
                await store.call(handover.forget, store, self._key)
            if first.inherited or (first.template and first.template.created >= first.began):
                timeline.tidy()
        except ZeishError as error:
            self.contexts.close(error)
            raise
        except BaseException as error:
            self.contexts.close(MachineError(f"The kernel didn't start ({error!r})", "run `zeish doctor`"))
            raise
        self.default.open()
        self.default.slot.start_unasked()
        self._tasks.spawn(self.sleep.follow())

    def _adopted(self, guest: Guest) -> None:
        def ended(error: MachineError) -> None:
            if guest is self._machines.guest:
                self._end(error.with_cure(self._cures.dead_machine))

        guest.handler, guest.on_end = self._requests.serve, ended
        if guest.ended:
            ended(guest.ended)

    async def snapshot(
        self, turn: Turn | Cell, refs: Sequence[Ref], message: str = "", *, exact: bool = True
    ) -> Node:
        """Unless it is `exact`, the running cell may still change the state."""
        node = await self._owner.run(turn, lambda transition: self._save(transition, refs, message, exact))
        self.timeline.tidy(node)
        return node

    async def take_free_turn(self, stack: contextlib.AsyncExitStack) -> bool:
        """For as long as the stack lasts, unless a cell keeps it for more than a moment."""
        taking = asyncio.ensure_future(stack.enter_async_context(self.default.between_cells()))
        try:
            while not (await asyncio.wait([taking], timeout=_MOMENT_SECONDS))[0]:
                if self.default.current and self.default.current.in_kernel:
                    return False
            return taking.result() is None
        finally:
            taking.cancel()
            await asyncio.wait([taking])

    async def save_present(self) -> str:
        """A snapshot's id. It wakes no sleeper, and neither waits for a running cell nor stops it."""
        ref = Ref(self.timeline.scope, "auto")
        if self.sleep.is_asleep:
            return self.machine.node.id
        async with contextlib.AsyncExitStack() as stack:
            if await self.take_free_turn(stack):
                await self.workspace.catch_up(self.machine, both_ways=True)
                return (await self.snapshot(Turn.HELD, [ref])).id
        if (step := self.timeline.step) and step.before and step.before in await self.timeline.kept():
            return step.before
        return (await self._owner.run(Turn.HELD, lambda _: self._machines.save_beside(ref))).id

    @contextlib.asynccontextmanager
    async def frozen(self, turn: Turn | Cell) -> AsyncIterator[Node]:
        """A snapshot that lasts for the block, and for as long as its clones need it."""
        store = self.runtime.store
        async with contextlib.AsyncExitStack() as stack:

            async def save(transition: Transition) -> Node:
                node = await store.acquire(store.pin, (await self._save(transition)).id)
                stack.callback(lambda: None if self.ended else self.timeline.tidy())
                return await stack.enter_async_context(store.releasing(node))

            yield await self._owner.run(turn, save)

    async def _save(
        self, transition: Transition, refs: Sequence[Ref] = (), message: str = "", exact: bool = True
    ) -> Node:
        async with contextlib.AsyncExitStack() as stack:
            await transition.stoppable(stack.enter_async_context(self.contexts.fit_to_copy()))
            return await self.timeline.save(refs, message, exact=exact)

    async def pause(
        self, commit: Callable[[Callable[[Ref], Awaitable[object]]], Awaitable[None]], *, busy: bool = False
    ) -> None:
        """Once no cell runs, or at once if it is `busy`, `commit` saves the machine with its argument.

        When that has recorded it, the session ends.
        """

        async def carry_out(transition: Transition) -> None:
            await self.workspace.catch_up(self.machine, both_ways=True)
            await commit(self._machines.save_busy if busy else lambda ref: self.timeline.save([ref]))
            self._is_paused = True
            self._end(KernelStopped("The sandbox has been paused."))

        await self._owner.run(Turn.HELD if busy else Turn.WAIT_FOR_ALL, carry_out)

    def _end(self, error: ZeishError) -> None:
        async def finish() -> None:
            await self.default.drained()
            if not self.finished.done():
                self.finished.set_result(error)

        if not self.ended:
            self._owner.end(error)
            self._tasks.spawn(finish())

    async def _let_transitions_end(self) -> None:
        async with asyncio.timeout(patience(_FINISH_SECONDS)):
            await self._owner.wait()

    async def restart(self) -> bool:
        """Restart Kernel, in this machine: only the disk is kept. If that can't be done, call `shutdown`."""
        return self._owner.phase is Phase.RUNNING and await to_the_end(self._restart())

    async def _restart(self) -> bool:
        reason, owner = KernelStopped("The kernel has been restarted."), self._owner
        owner.phase = Phase.RESTARTING
        self.resuming.decline()
        with owner.preempting(reason):
            try:
                await self._let_transitions_end()
                await self._end_processes(reason, restart=True)
            except (ZeishError, TimeoutError) as error:
                log.warning("The kernel's processes weren't all ended, so its machine will be. %s", error)
                return False
        if self.ended:
            return False
        owner.phase = Phase.RUNNING
        self.autosnapshots.set_mode(self.runtime.settings.autosnapshot)
        self.default.slot.start_unasked()
        return True

    async def is_current(self) -> bool:
        """Whether a new session with the same settings would have a machine like this one, and the same files."""
        if not self.running or not self.workspace.check() or not await self.machine.network.follows_host():
            return False
        return await handover.can_run_on(self.runtime, self.machine)

    async def _end_processes(self, reason: KernelStopped, *, restart: bool) -> None:
        """Give `atexit` and open files their chance, end all that is left, and take the last files out.

        That takes as long as they keep moving.
        """
        if not (cell := self.default.current) or cell.state is State.FINISHING:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience(_EXIT_SECONDS)):
                    await self.default.after_cell()
                    if restart and self.default.last_count and self.default.slot.kernel:
                        await self.autosnapshots.before_change()
        async with asyncio.timeout(patience(_EXIT_SECONDS)):
            await self.contexts.stop_kernels(reason)
            await self.default.after_cell()
            await self.guest.stop_all()
        if await self.workspace.sync(self.machine):
            self._has_unsent_files = False

    async def shutdown(self, *, restart: bool = False, following: Settings | None = None) -> None:
        """End the machine. With `restart` it is left for the next session of the same key, which has `following`."""
        self._closing = self._closing or asyncio.create_task(
            self._shutdown(restart and bool(self._key), following)
        )
        await asyncio.shield(self._closing)

    async def _shutdown(self, restart: bool, following: Settings | None) -> None:
        store, reason = self.runtime.store, KernelStopped("The kernel has been shut down.")
        # Unless something of it outlasts the machine, nothing need finish.
        gently = (restart or self.workspace.in_use) and self._owner.phase is not Phase.RESTARTING
        gently &= not self._is_paused  # its processes live on, and must not tidy their files away
        saves = not restart and self.resuming.is_wanted
        with self._owner.preempting(reason):
            if gently or saves:
                with contextlib.suppress(TimeoutError):
                    await self._let_transitions_end()
            self._has_unsent_files = self.workspace.in_use and bool(self._key) and not self.sleep.is_asleep
            if saves:
                await self.resuming.save(exact=await self._come_to_rest())
            died = self._machines.guest and self.guest.ended
            self._end(reason)
        try:
            if self._machines.guest:
                disk, keeps_disk = handover.ref(self._key), restart or self._has_unsent_files
                try:
                    saved = gently and await self._wind_down(reason, restart, following)
                    if keeps_disk := not saved and (restart or self._has_unsent_files):
                        with contextlib.suppress(ZeishError):
                            await self.machine.call("sync", seconds=20)
                finally:
                    await self.machine.stop(disk if keeps_disk else None)
                if self._has_unsent_files:
                    await store.call(unsent.keep, store, self.timeline.scope, disk)
        except (ZeishError, OSError) as error:
            log.warning("The kernel's disk is left in its folder, for the restart. %s", error)
        finally:
            await self._owner.wait()
            await self.contexts.finish()
            await self._tasks.cancel()
            await asyncio.gather(self.resuming.close(), self.outputs.close(), self.cache.close())
            if not self.finished.done():
                self.finished.set_result(self.ended or reason)
            await self.workspace.close()
            await self.timeline.settle()
            await self.timeline.upkeep.close(restart=restart)
        if restart and self._machines.guest and not self.sleep.is_asleep:  # a sleeper has left its own
            self.history.variables_lost()
            note = self._machines.note.of(
                self.history, str(died) if died and not self.default.explained else ""
            )
            await store.call(handover.leave, store, self._key, note)
        elif self._key and not restart:
            await store.call(handover.forget, store, self._key)

    async def _come_to_rest(self) -> bool:
        """Interrupt the running cell. Returns whether the machine can then be saved."""
        context = self.default
        if context.current:
            context.interrupt()
        for seconds in (_STOP_SECONDS, _EXIT_SECONDS):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(context.after_cell(), patience(seconds))
                return self._owner.phase is Phase.RUNNING
            if context.current and context.current.in_kernel:
                break
        return False

    async def _wind_down(self, reason: KernelStopped, restart: bool, following: Settings | None) -> bool:
        """Let Python finish. Returns whether the machine was saved for the restart."""
        machine, following = self.machine, following or self.runtime.settings
        try:
            await self._end_processes(reason, restart=restart)
            if restart and following.image == self.runtime.settings.image:
                runtime = replace(self.runtime, settings=following)
                if await handover.can_run_on(runtime, machine):
                    await machine.snapshot(Moment, [handover.ref(self._key)])
                    return True
        except TimeoutError:
            log.warning("The kernel didn't finish in time.")
        except ZeishError as error:
            log.info("The kernel wasn't wound down. %s", error)
        return False
