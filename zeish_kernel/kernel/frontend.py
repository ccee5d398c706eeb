"""What a context's clients have been told. It outlasts any one kernel or machine."""

from __future__ import annotations

from dataclasses import replace
from html import escape

from zeish_kernel.base.fields import Fields
from zeish_kernel.base.tasks import as_error
from zeish_kernel.base.text import Aside, printable
from zeish_kernel.kernel.debugger import Debugger
from zeish_kernel.kernel.kernel import Kernel, Listener, ask
from zeish_kernel.kernel.message import FEATURE, NOTE, Json, Message, error_content
from zeish_kernel.kernel.widget_updates import WidgetUpdates, is_update

_MAX_COMMS = 100_000


class Frontend:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        """Each gets every message. One on shell, control or stdin is for the sender of its parent."""
        self.comms: set[str] = set()
        self.debugger = Debugger()
        self.widget_updates = WidgetUpdates()
        self.subshells: dict[str, str] = {}
        """A client's id for each, and today's machine's."""
        self.has_status_bar = False
        """Then it needs no `Aside`, which would be saved in the notebook."""

    async def emit(self, channel: str, message: Message) -> None:
        self.track(message)
        for listener in tuple(self.listeners):
            try:
                await listener(channel, message)
            except Exception as error:  # one client's fault must cost no other its reply
                as_error(error)

    def track(self, message: Message) -> None:
        if message.kind == "debug_event":
            self.debugger.heard(message.content)
        elif is_update(message):
            self.widget_updates.seen(message)
        comm = message.content.get("comm_id")
        if isinstance(comm, str) and len(comm) < 256:
            if message.kind == "comm_open" and len(self.comms) < _MAX_COMMS:
                self.comms.add(comm)
            elif message.kind == "comm_close":
                self.comms.discard(comm)

    async def publish(self, kind: str, content: Json, parent: Message | None) -> None:
        await self.emit("iopub", Message.new(kind, content, parent))

    async def status(self, state: str, parent: Message | None) -> None:
        await self.publish("status", {"execution_state": state}, parent)

    async def say(self, text: str, parent: Message | None, stream: str = "stderr") -> None:
        await self.publish("stream", {"name": stream, "text": f"{text}\n"}, parent)

    async def note(self, text: str, request: Message) -> None:
        """One line of the host's."""
        if not isinstance(text, Aside):
            message = Message.new("stream", {"name": "stderr", "text": f"{printable(text)}\n"}, request)
        elif request.content.get("allow_stdin") and not self.has_status_bar:
            style = "color:var(--jp-ui-font-color2,#777);font-size:smaller"
            bundle = {"text/plain": text, "text/html": f'<div style="{style}">{escape(text)}</div>'}
            message = Message.new("display_data", {"data": bundle, "metadata": {}, "transient": {}}, request)
        else:
            return
        await self.emit("iopub", replace(message, metadata={NOTE: True}))

    async def show(self, bundle: Json, parent: Message | None) -> None:
        await self.publish("display_data", {"data": bundle, "metadata": {}, "transient": {}}, parent)

    async def conclude(self, channel: str, request: Message, reply: Message | None) -> None:
        if reply:
            await self.emit(channel, reply)
        for release in self.widget_updates.releases(request):
            await self.emit("iopub", release)
        await self.status("idle", request)

    async def answer(self, channel: str, request: Message, content: Json) -> None:
        """Handle a request on the host alone."""
        await self.status("busy", request)
        await self.conclude(channel, request, request.reply(content))

    async def drop(self, message: Message) -> None:
        """End a message that has no reply, and that no kernel gets."""
        await self.status("busy", message)
        await self.status("idle", message)

    async def failure(self, request: Message, name: str, text: str, count: int = 0) -> Message | None:
        """Show an error that the guest can't, and return the reply that goes with it."""
        content = error_content(name, text)
        if request.kind == "execute_request":
            await self.publish("error", content, request)
            content = {**content, "execution_count": count, "user_expressions": {}, "payload": []}
        return request.reply({"status": "error", **content}) if request.kind.endswith("_request") else None

    def for_guest(self, request: Message) -> Message:
        """A client's request, with the subshell's id as this machine has it."""
        for part in ("header", "content"):
            fields = getattr(request, part)
            if isinstance(name := fields.get("subshell_id"), str) and name in self.subshells:
                changed: Json = {part: {**fields, "subshell_id": self.subshells[name]}}
                request = replace(request, **changed)
        return request

    def for_client(self, request: Message, reply: Message) -> Message:
        """The guest's reply, with subshells' ids as the clients have them, and the host's own feature."""
        if request.kind == "debug_request":
            self.debugger.answered(request.content, reply.content)
        elif request.kind == "kernel_info_request":
            features = [*Fields(reply.content).each("supported_features", str), FEATURE]
            return replace(reply, content={**reply.content, "supported_features": features})
        elif request.kind == "create_subshell_request" and isinstance(
            name := reply.content.get("subshell_id"), str
        ):
            self.subshells[name] = name
        elif request.kind == "delete_subshell_request":
            self.subshells.pop(str(request.content.get("subshell_id")), None)
        elif request.kind == "list_subshell_request" and reply.content.get("status") == "ok":
            return replace(reply, content={**reply.content, "subshell_id": list(self.subshells)})
        return reply

    async def subshells_in(self, kernel: Kernel) -> dict[str, str]:
        """Find or make a counterpart in a new machine for each subshell that the clients know."""
        if not self.subshells:
            return {}
        listed = await ask(kernel, "control", Message.new("list_subshell_request", {}))
        spare = Fields(listed.content).each("subshell_id", str)
        rebuilt = {ours: theirs for ours, theirs in self.subshells.items() if theirs in spare}
        spare = [name for name in spare if name not in rebuilt.values()]
        for ours in self.subshells.keys() - rebuilt.keys():
            if not spare:
                made = await ask(kernel, "control", Message.new("create_subshell_request", {}))
                spare.append(str(made.content.get("subshell_id")))
            rebuilt[ours] = spare.pop()
        return rebuilt

    def forget_kernel(self) -> set[str]:
        """The kernel is gone, with its subshells and its comms. Returns those comms."""
        comms, self.comms, self.subshells, self.debugger = self.comms, set(), {}, Debugger()
        return comms

    async def announce_unpaused(self) -> None:
        """A kernel that stood at a breakpoint has been replaced."""
        for thread in list(self.debugger.paused):
            body = {"threadId": thread, "allThreadsContinued": True}
            await self.publish(
                "debug_event", {"seq": 0, "type": "event", "event": "continued", "body": body}, None
            )

    async def announce_restart(self, comms: set[str]) -> None:
        """Say what Jupyter's server says when it has replaced a dead kernel."""
        await self.close_comms(comms)
        await self.status("restarting", None)

    async def close_comms(self, comms: set[str]) -> None:
        for comm in comms:
            await self.publish("comm_close", {"comm_id": comm, "data": {}}, None)
