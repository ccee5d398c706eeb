"""Serves this computer's workspace and forwards to a kernel on a server, which is trusted no more than a guest."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from zeish_kernel.api.calls import Calls
from zeish_kernel.base.fields import Fields, field_of
from zeish_kernel.base.home import Home
from zeish_kernel.errors import MachineError, RequestRefused
from zeish_kernel.kernel.message import Json
from zeish_kernel.link import Reply
from zeish_kernel.settings import Settings
from zeish_kernel.workspace import Workspace
from zeish_kernel.workspace.parties import Say
from zeish_provisioner.forwards import Forwards
from zeish_provisioner.remote_machine import RemoteMachine


class RemoteWorkspace:
    """It is its workspace's `User`. The server calls the `on_` methods."""

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        notebook: Path | None,
        owner: str,
        send: Callable[[bytes], None],
    ) -> None:
        self.settings, self.folder, self.notebook, self.home = settings, folder, notebook, Home()
        self.calls = Calls(send, self)
        self.workspace = Workspace(self)
        self.workspace.owner = owner
        self._machines: dict[int | None, RemoteMachine] = {}
        self._kernels: list[RemoteMachine] = []
        """The machines that are no clones. The last is the present one."""
        self._forwards = Forwards(self._present)

    def notify(self, text: str) -> None:
        self.calls.tell("say", text=text)

    def offer(self, notices: list[str]) -> Json:
        """Raises if the settings can't be used."""
        args = self.workspace.wake_args("new")
        return {
            "in_use": self.workspace.in_use,
            "cwd": args["cwd"],
            "data_folders": args.get("data_folders", []),
            "description": self.workspace.describe(),
            "notices": notices,
        }

    def _present(self) -> RemoteMachine:
        if not self._kernels:
            raise MachineError("The machine has stopped.")
        return self._kernels[-1]

    def _read(self, request: Reply) -> tuple[RemoteMachine, Say, Fields]:
        fields = Fields(request.data)
        if not (machine := self._machines.get(fields.whole("machine"))):
            raise MachineError("The machine has stopped.")
        index = fields.whole("say")
        return machine, lambda text: self.calls.tell("say", text=text, say=index), fields

    async def on_attach(self, request: Reply) -> None:
        fields = Fields(request.data)
        number, reason = fields.whole("machine") or 0, fields.text("reason")
        if number in self._machines:
            raise RequestRefused("That machine is attached already.")
        machine = RemoteMachine(self.calls, number)
        self._machines[number] = machine
        if reason != "clone":
            self._kernels.append(machine)
        await self.workspace.attach(machine, reason)

    async def on_died(self, request: Reply) -> None:
        fields = Fields(request.data)
        await self._end(fields.whole("machine"), MachineError(str(request.data.get("cause"))))

    async def _end(self, number: int | None, error: MachineError) -> None:
        if machine := self._machines.pop(number, None):
            self._kernels = [other for other in self._kernels if other is not machine]
            await machine.end(error)

    async def on_catch_up(self, request: Reply) -> None:
        machine, say, fields = self._read(request)
        cells = None if fields.whole("say") is None else say
        await self.workspace.catch_up(machine, cells, both_ways=fields.flag("both_ways"))

    async def on_sync(self, request: Reply) -> Json:
        machine, say, fields = self._read(request)
        progress = None if fields.whole("say") is None else say
        return {"out": await self.workspace.sync(machine, progress, no_files=fields.flag("no_files"))}

    async def on_begin_inputs(self, request: Reply) -> None:
        await self.workspace.begin_inputs()

    async def on_gather_inputs(self, request: Reply) -> Json:
        return await self.workspace.gather_inputs(self._read(request)[0], field_of(request.data, "lookups"))

    async def on_judge_inputs(self, request: Reply) -> Json:
        return {"verdicts": await self.workspace.judge_inputs(Fields(request.data).each("steps", dict))}

    async def on_explain(self, request: Reply) -> Json:
        return {"text": await self.workspace.explain(Fields(request.data).text("text", 1 << 14))}

    async def on_complete(self, request: Reply) -> None:
        await self.workspace.complete(self._read(request)[0])

    async def on_collect(self, request: Reply) -> None:
        clone, say, fields = self._read(request)
        await self.workspace.collect(clone, fields.texts("globs", 100), fields.whole("index") or 0, say)

    async def on_magic(self, request: Reply) -> Json:
        machine, say, fields = self._read(request)
        name, argument = fields.text("magic"), fields.text("argument", 4096)
        return {"text": await self.workspace.serve_magic(name, machine, argument, say)}

    async def on_forward(self, request: Reply) -> Json:
        url, tunnel = await self._forwards.forward(Fields(request.data).whole("port") or 0)
        return {"url": url, "tunnel": tunnel}

    async def on_stop_forwarding(self, request: Reply) -> None:
        await self._forwards.stop_forwarding(Fields(request.data).whole("port") or 0)

    async def close(self, error: MachineError) -> None:
        self.calls.fail(error)
        await self.calls.close()
        await self._forwards.close()
        for number in list(self._machines):
            await self._end(number, error)
        await self.workspace.close()
