"""An idle kernel saves itself and ends its VMM, until its next request.

All of that is one transition, which keeps the turn. So whatever needs the machine waits for it, as for any other.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from datetime import timedelta
from functools import partial

from zeish_kernel.base import heap
from zeish_kernel.base.fields import Answer
from zeish_kernel.base.tasks import as_error, log
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel import handover, origins
from zeish_kernel.kernel.autosnapshots import Autosnapshots
from zeish_kernel.kernel.context import Context
from zeish_kernel.kernel.machine_slot import MachineSlot
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.owner import Owner, Transition, Turn
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.workspace import Workspace

_RETRY_SECONDS = 60
_LAST_WORDS = "It had been asleep: `%undo` brings back its variables."


class Sleep:
    def __init__(
        self,
        runtime: Runtime,
        owner: Owner,
        timeline: Timeline,
        machines: MachineSlot,
        context: Context,
        workspace: Workspace,
        autosnapshots: Autosnapshots,
        key: str,
    ) -> None:
        self.is_asleep = False
        self.kept_awake_by = ""
        """The guest's words, at the last try."""
        self._runtime = runtime
        self._owner = owner
        self._timeline = timeline
        self._machines = machines
        self._context = context
        self._workspace = workspace
        self._autosnapshots = autosnapshots
        self._key = key
        self._after = runtime.settings.hibernate_after if key else 0
        self._due = 0.0
        self._is_trying = False

    def describe(self) -> str:
        if not self._after:
            return "never"
        why = f". At the last try it was kept awake by {self.kept_awake_by}" * bool(self.kept_awake_by)
        return f"after {timedelta(seconds=self._after)} idle{why}"

    async def follow(self) -> None:
        """For as long as the session runs."""
        if not self._after:
            return
        self._context.frontend.listeners.append(self._hear)
        self._timeline.watchers.append(self._stir)
        self._stir()
        while not self._owner.ended:
            await asyncio.sleep(self._due - time.monotonic())
            if (now := time.monotonic()) >= self._due:
                self._due = due = now + min(self._after, _RETRY_SECONDS)
                try:
                    if not self._context.busy:
                        await self._owner.run(Turn.WAIT_FOR_ALL, partial(self._try, due))
                except (ZeishError, OSError) as error:
                    log.info("The kernel stays awake. %s", as_error(error))

    async def wake(self) -> None:
        """For what needs the machine, and is no cell."""
        self._stir()
        if self._is_trying:
            async with self._context.between_cells():
                self._stir()

    async def _hear(self, channel: str, message: Message) -> None:
        if message.kind == "status":
            self._stir()

    def _stir(self) -> None:
        self._due = time.monotonic() + self._after

    async def _try(self, due: float, transition: Transition) -> None:
        store, guest = self._runtime.store, self._machines.current
        with self._context.dormant() as wanted, contextlib.ExitStack() as stack:
            if due != self._due or (guest.kernel and guest.kernel.pending):
                return
            self._is_trying = True
            stack.callback(setattr, self, "_is_trying", False)
            answer = await transition.stoppable(guest.machine.call("activity", seconds=10))
            self.kept_awake_by = Answer(answer.data).text("by", 200)
            if self.kept_awake_by or wanted.is_set():
                return
            try:
                async with store.releasing(await self._save()) as node:
                    if not wanted.is_set() and not transition.interrupted:
                        await self._sleep(transition, node, wanted)
            finally:
                if not self.is_asleep:
                    await store.call(handover.forget, store, self._key)

    async def _save(self) -> Node:
        """Pinned. It is also what a restart gets if this process is killed."""
        store, timeline, ref = self._runtime.store, self._timeline, handover.ref(self._key)
        if self._autosnapshots.mode == "off":
            node = await self._machines.save([ref])
        else:
            node = await timeline.save([ref, Ref(timeline.scope, "auto")])
        await store.call(
            handover.leave, store, self._key, self._machines.note.of(timeline.history, _LAST_WORDS)
        )
        return await store.acquire(store.pin, node.id)

    async def _sleep(self, transition: Transition, node: Node, wanted: asyncio.Event) -> None:
        self.is_asleep, on_end = True, self._machines.current.on_end
        await self._machines.vacate()
        self._timeline.tidy(node)
        await self._timeline.upkeep.settle()
        heap.trim()
        with contextlib.suppress(ZeishError):  # a restart or a shutdown lets its processes finish too
            await transition.stoppable(wanted.wait())
        if self._owner.ended:
            return
        try:
            self._machines.adopt(await origins.load(self._runtime, self._workspace, node, "wake"))
        except Exception as failure:
            return on_end(MachineError(f"The sleeping kernel didn't wake ({as_error(failure).cause})."))
        self.is_asleep = False
        self._timeline.record()
