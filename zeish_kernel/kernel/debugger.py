"""What the clients have set in a kernel's debugger, so that a machine from another time can be given the same."""

from __future__ import annotations

import asyncio
from itertools import count

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.fields import Fields, field_of
from zeish_kernel.errors import MachineError
from zeish_kernel.kernel.kernel import Kernel, ask
from zeish_kernel.kernel.message import Json, Message

_MOST_CELLS = 2000
_SECONDS = 60
_numbers = count(1 << 20, 2)  # ipykernel takes the next one for a request of its own


async def _ask(kernel: Kernel, command: str, arguments: Json) -> Json:
    content = {"type": "request", "seq": next(_numbers), "command": command, "arguments": arguments}
    try:
        async with asyncio.timeout(patience(_SECONDS)):
            return field_of(
                (await ask(kernel, "control", Message.new("debug_request", content))).content, "body"
            )
    except TimeoutError:
        raise MachineError(
            f"The snapshot's debugger didn't answer `{command}`", "turn the debugger off, and try again"
        ) from None


class Debugger:
    """A new one stands for a debugger that is off."""

    def __init__(self) -> None:
        self.paused: set[int] = set()
        """The threads that the clients show as stopped."""
        self._start: dict[str, Json] = {}
        self._cells: dict[str, str] = {}
        self._breakpoints: dict[str, Json] = {}
        self._exceptions: Json | None = None

    def answered(self, request: Json, reply: Json) -> None:
        """Follow a client's `debug_request`."""
        command, arguments = request.get("command"), field_of(request, "arguments")
        if command == "disconnect":
            self.paused, self._start, self._breakpoints, self._exceptions = set(), {}, {}, None
        elif reply.get("success") is not True:
            return
        elif command in ("initialize", "attach"):
            self._start[command] = arguments
        elif command == "dumpCell" and isinstance(path := field_of(reply, "body").get("sourcePath"), str):
            self._cells[path[:4096]] = str(arguments.get("code"))
            if len(self._cells) > _MOST_CELLS:
                self._cells = {path: self._cells[path] for path in self._cells.keys() & self._breakpoints}
        elif command == "setBreakpoints":
            self._breakpoints[str(field_of(arguments, "source").get("path"))] = arguments
        elif command == "setExceptionBreakpoints":
            self._exceptions = arguments

    def heard(self, event: Json) -> None:
        """Follow a `debug_event`."""
        thread = field_of(event, "body").get("threadId")
        if event.get("event") == "stopped" and type(thread) is int and len(self.paused) < 100:
            self.paused.add(thread)
        elif event.get("event") == "continued":
            self.paused.clear()

    async def apply(self, kernel: Kernel, may_be_on: bool) -> None:
        """Make a kernel's debugger like this one."""
        is_wanted = "attach" in self._start
        if not is_wanted and not may_be_on:
            return
        found = await _ask(kernel, "debugInfo", {})
        if not is_wanted:
            if found.get("isStarted"):
                await _ask(kernel, "disconnect", {"restart": False, "terminateDebuggee": False})
            return
        if not found.get("isStarted"):
            for command, arguments in self._start.items():
                await _ask(kernel, command, arguments)
        await self._set_breakpoints(kernel, Fields(found).each("breakpoints", dict))
        await _ask(kernel, "setExceptionBreakpoints", self._exceptions or {"filters": []})
        await _ask(kernel, "configurationDone", {})

    async def _set_breakpoints(self, kernel: Kernel, found: list[Json]) -> None:
        for old in found[:_MOST_CELLS]:
            if old.get("breakpoints"):
                await _ask(
                    kernel, "setBreakpoints", {"source": {"path": old.get("source")}, "breakpoints": []}
                )
        for path, arguments in list(self._breakpoints.items()):
            if not arguments.get("breakpoints"):
                continue
            if path in self._cells:  # its file may not exist yet, and in another Python it has another name
                path = str((await _ask(kernel, "dumpCell", {"code": self._cells[path]})).get("sourcePath"))
            await _ask(kernel, "setBreakpoints", {**arguments, "source": {"path": path}})
