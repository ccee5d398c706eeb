"""Brings a page, which outlasts a restore, in line with the new machine: its subshells, debugger and widgets."""

from __future__ import annotations

from zeish_guest import wire
from zeish_kernel.kernel.frontend import Frontend
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.kernel import ask
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.widget_updates import is_update


class Page:
    """It follows one move. The clients hear nothing before `commit`."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._said: list[Message] = []
        self._size = 0
        self._subshells: dict[str, str] = {}
        self._redrawing = False

    async def listen(self, channel: str, message: Message) -> None:
        """Keep the widgets' state, which a kernel sends as it wakes."""
        if (
            channel == "iopub"
            and message.kind not in ("status", "debug_event")
            and self._size < wire.MAX_MESSAGE
        ):
            self._size += sum(map(len, message.parts()))
            self._said.append(message)

    async def prepare(self, new: Guest) -> None:
        if new.kernel:
            self._subshells = await self._frontend.subshells_in(new.kernel)
            await self._frontend.debugger.apply(new.kernel, new.may_debug)
            if new.comms:  # their state travels apart from the wake's answer, and ahead of this idle
                await ask(new.kernel, "control", Message.new("kernel_info_request", {}))

    def commit(self, old: Guest) -> None:
        self._frontend.subshells |= self._subshells
        self._redrawing = bool(
            old.kernel and any(is_update(one.message) for one in old.kernel.pending.values())
        )

    async def finish(self, new: Guest) -> None:
        frontend = self._frontend
        if self._redrawing or self._said:
            await frontend.widget_updates.drain(self._redrawing)
        await frontend.announce_unpaused()
        await frontend.close_comms(frontend.comms - new.comms)
        for message in self._said:  # only now, when the old kernel's redrawing can't follow them
            message.metadata["zeish_reopened"] = True  # the extension then draws such a widget again
            await frontend.emit("iopub", message)
