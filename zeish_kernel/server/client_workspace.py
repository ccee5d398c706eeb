"""A remote kernel's workspace and ports, which are on its client. That applies their rules."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from zeish_kernel.api.calls import Calls
from zeish_kernel.base.fields import Fields
from zeish_kernel.errors import MachineError, RequestRefused
from zeish_kernel.kernel.message import Json
from zeish_kernel.link import CALL_LIMIT, Channel, Reply
from zeish_kernel.runtime import Runtime
from zeish_kernel.workspace import Workspace
from zeish_kernel.workspace.parties import Guest, Say

_SERVICES = ("tree.", "data.", "ports.")
_MOST_CHANNELS = 1024
_MOST_NOTICES = 40
_LARGEST = 64 << 20


class Offer(BaseModel):
    """What a client says of its workspace as it starts a kernel."""

    in_use: bool
    cwd: str
    data_folders: list[str]
    description: str
    notices: list[str] = []


class ClientWorkspace(Workspace):
    def __init__(self, runtime: Runtime, offer: Offer, send: Callable[[bytes], None]) -> None:
        super().__init__(runtime)
        self._notices = runtime.notices
        self.calls = Calls(send, self)
        self._offer = offer
        self._numbers = itertools.count(1)
        self._machines: dict[Guest, int] = {}
        self._channels: dict[int | None, Channel] = {}
        self._says: list[Say] = []

    @property
    def in_use(self) -> bool:
        return self._offer.in_use

    def wake_args(self, reason: str) -> dict[str, Any]:
        args = {"workspace": self.in_use, "data_folders": self._offer.data_folders}
        return {**args, "cwd": self._offer.cwd} if reason == "new" else args

    def describe(self) -> str:
        return self._offer.description

    async def attach(self, machine: Guest, reason: str) -> None:
        number = self._machines[machine] = next(self._numbers)

        def died(_: object) -> None:
            del self._machines[machine]
            self.calls.tell("died", machine=number, cause=str(machine.died.result()))

        machine.died.add_done_callback(died)
        await self.calls.call("attach", machine=number, reason=reason)

    async def _pass_on(self, name: str, machine: Guest, say: Say | None = None, **args: Any) -> Fields:
        if machine not in self._machines:
            raise machine.died.result()
        if say:
            if say not in self._says:
                self._says.append(say)
            args["say"] = self._says.index(say)
        return Fields((await self.calls.call(name, machine=self._machines[machine], **args)).data)

    async def catch_up(self, machine: Guest, say: Say | None = None, *, both_ways: bool = False) -> None:
        if self.in_use:
            await self._pass_on("catch_up", machine, say, both_ways=both_ways)

    async def sync(self, machine: Guest, say: Say | None = None, *, no_files: bool = False) -> bool:
        return not self.in_use or (await self._pass_on("sync", machine, say, no_files=no_files)).flag("out")

    async def begin_inputs(self) -> None:
        await self.calls.call("begin_inputs")

    async def gather_inputs(self, machine: Guest, lookups: Json) -> Json:
        return (
            await self.calls.call("gather_inputs", machine=self._machines.get(machine), lookups=lookups)
        ).data

    async def judge_inputs(self, steps: list[Json]) -> list[str]:
        return Fields((await self.calls.call("judge_inputs", steps=steps)).data).texts(
            "verdicts", len(steps), 1 << 14
        )

    async def explain(self, text: str) -> str:
        return Fields((await self.calls.call("explain", text=text)).data).text("text", 1 << 14)

    async def complete(self, machine: Guest) -> None:
        await self._pass_on("complete", machine)

    async def collect(self, clone: Guest, globs: list[str], index: int, say: Say) -> None:
        await self._pass_on("collect", clone, say, globs=globs, index=index)

    async def serve_magic(self, name: str, machine: Guest, argument: str, say: Say) -> str:
        return (await self._pass_on("magic", machine, say, magic=name, argument=argument)).text(
            "text", 1 << 21
        )

    async def forward(self, port: int) -> tuple[str, str]:
        answer = Fields((await self.calls.call("forward", port=port)).data)
        return answer.text("url"), answer.text("tunnel")

    async def stop_forwarding(self, port: int) -> None:
        await self.calls.call("stop_forwarding", port=port)

    async def close(self) -> None:
        await self.calls.close()

    # What the client calls.

    async def on_say(self, request: Reply) -> None:
        fields = Fields(request.data)
        text, index = fields.text("text", 1 << 14), fields.whole("say")
        if len(self._notices) < _MOST_NOTICES:
            (self._says[index] if index is not None and index < len(self._says) else self._user.notify)(text)

    def _subject(self, fields: Fields) -> tuple[Guest, str, int]:
        """The machine, the service and the limit of a call or a channel."""
        number, service = fields.whole("machine"), fields.text("service")
        machine = next((machine for machine, known in self._machines.items() if known == number), None)
        if not machine:
            raise MachineError("The machine has stopped.")
        if not service.startswith(_SERVICES) or len(self._channels) >= _MOST_CHANNELS:
            raise RequestRefused(f"A client can't open `{service[:80]}`, or has too many channels.")
        return machine, service, min(fields.whole("limit") or CALL_LIMIT, _LARGEST)

    async def on_call(self, request: Reply) -> Reply:
        fields, args = Fields(request.data), request.data.get("args")
        machine, service, limit = self._subject(fields)
        return await machine.call(
            service, args, *request.blobs, limit=limit, seconds=fields.seconds("seconds")
        )

    async def on_open(self, request: Reply) -> None:
        fields = Fields(request.data)
        machine, service, limit = self._subject(fields)
        channel = machine.open(service, limit)
        assert isinstance(channel, Channel)
        self._channels[fields.whole("channel")] = channel

    def _channel(self, request: Reply) -> Channel:
        if not (channel := self._channels.get(Fields(request.data).whole("channel"))):
            raise MachineError("The machine has stopped.")
        return channel

    async def on_send(self, request: Reply) -> None:
        await self._channel(request).send(request.data.get("data") or {}, *request.blobs)

    async def on_receive(self, request: Reply) -> Reply | Json:
        async for data, blobs in self._channel(request):
            return Reply({"data": data}, blobs)
        return {}

    async def on_close(self, request: Reply) -> None:
        if channel := self._channels.pop(Fields(request.data).whole("channel"), None):
            channel.close(discard=True)
