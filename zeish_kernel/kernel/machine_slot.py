"""The one machine that a session has at a time: saving it, and replacing it under its contexts."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from zeish_guest import wire
from zeish_kernel.base.tasks import Tasks, as_error
from zeish_kernel.kernel import magic_cells, origins
from zeish_kernel.kernel.cell import State
from zeish_kernel.kernel.contexts import Contexts
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.handover import LiveNote
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.kernel import ask
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.prestart import Prestart
from zeish_kernel.kernel.widget_updates import is_update
from zeish_kernel.machine import choice
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Moment, Node, Ref
from zeish_kernel.workspace import Workspace

_CODE_SHOWN = 200
_POLL_SECONDS = 0.05
_MOST_POLLS = 20


def _reason(node: Node) -> str:
    return "new" if node.manifest.moment.taken == "template" else "restore"


class MachineSlot:
    """A timeline's `Subject`, where `save`, `switch`, `settle` and `record` are described."""

    def __init__(
        self,
        runtime: Runtime,
        workspace: Workspace,
        contexts: Contexts,
        restart_key: str,
        on_adopt: Callable[[Guest], None],
        on_kept: Callable[[], None],
    ) -> None:
        """`on_kept` hears that a machine which was left has become its snapshot."""
        self.guest: Guest | None = None
        self.last_step = 0, ""
        """The count and the code of the last cell that changed the machine, which label its snapshots."""
        self._runtime = runtime
        self._workspace = workspace
        self._contexts = contexts
        self._note = LiveNote(restart_key, runtime.settings.image)
        self._on_adopt = on_adopt
        self._on_kept = on_kept
        self._leaving = Tasks()
        self._awaited = asyncio.Event()
        self.prestart = Prestart(runtime, self._leaving)

    @property
    def current(self) -> Guest:
        assert self.guest
        return self.guest

    def adopt(self, guest: Guest) -> None:
        self._note.move_to(guest.machine)
        self.guest = guest
        self._contexts.move_to(guest)
        self._on_adopt(guest)

    def record(self, history: History) -> None:
        self._note.write(history)

    def _moment(self, guest: Guest, message: str = "") -> Moment:
        cell, (count, code) = self._contexts.default.current, self.last_step
        inside = cell.request.id if cell and cell.pending and cell.state is State.RUNNING else ""
        if cell and inside and not cell.silent and magic_cells.counts(cell.code):
            count, code = cell.count, cell.code
        return guest.moment(inside, count=count, code=code.strip()[:_CODE_SHOWN], message=message)

    async def save(self, refs: Sequence[Ref], message: str) -> Node:
        guest = self.current
        return await guest.machine.snapshot(lambda: self._moment(guest, message), refs)

    async def switch(self, node: Node, keep_as: tuple[str, Ref] | None) -> None:
        """The new machine starts beside the old, and only then takes its place."""
        old, context = self.current, self._contexts.default
        frontend, cell = context.frontend, context.current
        inside = cell if cell and cell.state is State.RUNNING else None
        known = set(frontend.comms)
        if inside and not inside.silent and magic_cells.counts(inside.code):
            await self._workspace.after_cell(old.machine, context.say)
        said: list[Message] = []
        new, alive = await self._wake(node, known, said)
        try:
            if context.closed:
                raise context.closed
            if new.kernel:
                await frontend.rebuild_subshells(new.kernel)
                await frontend.debugger.apply(new.kernel, new.may_debug)
                if alive:  # its widgets' state travels apart from the wake's answer, and ahead of this idle
                    await ask(new.kernel, "control", Message.new("kernel_info_request", {}))
        except BaseException:
            await new.machine.stop()
            raise
        self._awaited.clear()
        self._leaving.spawn(self._leave(old, self._moment(old), keep_as))
        old.refuse_magics()
        if inside:
            inside.state = State.REPLACED
        redrawing = bool(old.kernel and any(is_update(one.message) for one in old.kernel.pending.values()))
        self.adopt(new)
        if new.machine.platform.vmm.name != old.machine.platform.vmm.name:
            choice.announce_emulation(self._runtime, new.machine.platform.vmm)
        self.last_step = node.manifest.moment.count, node.manifest.moment.code
        if redrawing or said:
            await frontend.widget_updates.drain(redrawing)
        await frontend.announce_unpaused()
        await frontend.close_comms(set(frontend.comms), alive)
        for message in said:  # only now, when the old kernel's redrawing can't follow them
            message.metadata["zeish_reopened"] = True  # the extension then draws such a widget again
            await frontend.emit("iopub", message)
        if node.memory and _reason(node) == "restore":
            await self._workspace.restored(new.machine, context.say)

    async def _wake(self, node: Node, comms: set[str], said: list[Message]) -> tuple[Guest, object]:
        """A machine of the node, and the comms that are alive in it. `said` gets its widgets' state."""
        size = 0

        async def listen(channel: str, message: Message) -> None:
            nonlocal size
            if (
                channel == "iopub"
                and message.kind not in ("status", "debug_event")
                and size < wire.MAX_MESSAGE
            ):
                size += sum(map(len, message.parts()))
                said.append(message)

        runtime = self._runtime
        if not node.memory:
            return await origins.boot(runtime, self._workspace, node), []
        extra: dict[str, Any] = {"comms": list(comms)}
        blobs: list[bytes] = []
        if attachment := await runtime.store.call(runtime.store.attachment, node):
            extra["results"], blobs = wire.decode(attachment)
        started = await self.prestart.take(node)
        guest, reply = await origins.load(
            runtime,
            self._workspace,
            node,
            _reason(node),
            extra,
            *blobs,
            listener=listen,
            started=Guest(started) if started else None,
        )
        return guest, reply.data.get("comms")

    async def _leave(self, old: Guest, moment: Moment, keep_as: tuple[str, Ref] | None) -> None:
        """Keep a replaced machine's state. The user's next cell doesn't wait for this."""
        try:
            if keep_as:
                await self._yield_to_cells()
                await old.machine.snapshot(lambda: moment, [keep_as[1]], keep_as[0])
        except Exception as failure:
            error = as_error(failure)
            self._contexts.default.say(f"The state before the restore couldn't be kept for %undo. {error}")
        finally:
            await old.machine.stop()
        self._on_kept()

    async def _yield_to_cells(self) -> None:
        """For a second at most, and not while someone waits in `settle`."""
        for _ in range(_MOST_POLLS):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._awaited.wait(), _POLL_SECONDS)
            if self._awaited.is_set() or not self._contexts.default.busy:
                return

    async def settle(self) -> None:
        self._awaited.set()
        await self._leaving.wait()
