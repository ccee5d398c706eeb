"""A machine as the core uses it: sandboxd's kernels, and the requests that their magics make."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from zeish_guest import wire
from zeish_kernel.base import time_zone
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.fields import Answer, field_of
from zeish_kernel.base.tasks import as_error
from zeish_kernel.errors import GuestError, MachineError, RequestRefused
from zeish_kernel.kernel import preload
from zeish_kernel.kernel.connection import KernelConnection, exit_error
from zeish_kernel.kernel.kernel import KernelStartFailed, KernelStopped
from zeish_kernel.kernel.message import Json
from zeish_kernel.link import Channel, Reply, TooLarge
from zeish_kernel.machine.machine import Machine
from zeish_kernel.store.records import Moment

MAX_CONTEXTS = 64
_HUNG_SECONDS = 4
Handler = Callable[[Reply], Awaitable[Reply | None]]
"""Answers a magic's request. With None, it leaves the magic waiting."""


@dataclass
class ContextInfo:
    """What sandboxd keeps of a code context, and so what a snapshot carries."""

    id: str = wire.DEFAULT_CONTEXT
    language: str = "python"
    cwd: str = ""
    """Where its kernels start. Empty, until the guest has said, for the machine's working folder."""


async def _refuse(request: Reply) -> Reply:
    raise RequestRefused("Magics don't work inside a clone", "use `%%fork --keep` to save one")


class Guest:
    def __init__(self, machine: Machine) -> None:
        """The first messages are only queued, so that they travel with the link's hello."""
        self.machine = machine
        self.handler: Handler = _refuse
        self._serving = asyncio.Lock()
        self.ended: MachineError | None = None
        """Why it can run no more code."""
        self.on_end: Callable[[MachineError], None] = lambda error: None
        """Hears of that before any of its requests ends."""
        self.contexts: list[ContextInfo] = []
        """Those that it woke with."""
        self.comms: set[str] = set()
        """Those that its kernel woke with."""
        self.may_debug = True
        """False if its kernel woke with the debugger off."""
        self.kernel: KernelConnection | None = None
        """The last kernel that the default context had."""
        machine.died.add_done_callback(lambda died: self._end(died.result()))
        if machine.node.memory:
            self.kernel = KernelConnection(machine, wire.DEFAULT_CONTEXT, machine.node.manifest.moment)
        machine.tasks.spawn(self._serve(machine.open("requests", wire.MAX_MESSAGE)))

    @property
    def language(self) -> str:
        """Of the default context, in a machine that doesn't have one yet."""
        return self.machine.runtime.settings.language

    async def languages(self) -> list[str]:
        """Those that its image has a kernel for."""
        return Answer((await self.machine.call("kernels.languages")).data).texts("items", 1000, 255)

    async def drop_other_language(self) -> None:
        """A template's kernel is Python, which makes way for another language's."""
        if any(info.id == wire.DEFAULT_CONTEXT and info.language != self.language for info in self.contexts):
            if self.kernel:
                self.kernel.expect_end(reason := KernelStopped("The template's Python has been stopped."))
                self.kernel.abandon(reason)
            self.kernel, self.contexts = None, []
            await self.stop_kernel(wire.DEFAULT_CONTEXT, remove=True)

    async def wake(self, args: dict[str, Any], *blobs: bytes) -> None:
        """Connect, and have a loaded machine leave the cell that it was saved in."""
        if (
            self.machine.node.manifest.moment.taken == "busy"
        ):  # as from a sleep, which asks no kernel anything
            await self._wake({**args, "reason": "wake"}, blobs)
            return self.kernel.may_be_busy() if self.kernel else None
        if not self.machine.node.manifest.moment.hung or not self.kernel:
            return await self._wake(args, blobs)
        await self.machine.greet()
        try:
            async with asyncio.timeout(_HUNG_SECONDS):
                await self.kernel.interrupt()
                await self._wake(args, blobs)
        except TimeoutError:
            raise MachineError(
                "That snapshot was taken inside a cell that ignores interrupts, and that still doesn't end",
                "go to the step before it",
            ) from None

    async def _wake(self, args: dict[str, Any], blobs: tuple[bytes, ...]) -> None:
        machine = self.machine
        if zone := time_zone.of_host():  # the sandboxd of 0.1.0 reads only the rule
            args = {**args, "zones": {zone.tz: zone.rule}, "zone_files": {zone.tz: zone.file.hex()}}
        call = asyncio.ensure_future(machine.call("wake", args, *blobs, seconds=120))
        try:
            await asyncio.sleep(0)  # so that the call is queued, and leaves with the hello
            await machine.greet()
            reply = await call
        finally:
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)
        self.comms = set(Answer(reply.data).each("comms", str))
        self.may_debug = reply.data.get("debugging") is not False
        self._read_contexts(Answer(reply.data).each("contexts", dict))
        if self.kernel:
            await self._leave_saved_cell(self.kernel)

    def _read_contexts(self, listed: list[Json]) -> None:
        running, self.contexts = False, []
        for fields in map(Answer, listed[:MAX_CONTEXTS]):
            info = ContextInfo(fields.text("id"), fields.text("language"), fields.path("cwd"))
            if not re.fullmatch(r"[0-9a-z]{1,32}", info.id):
                raise GuestError("The guest lists a context with an impossible id.")
            running |= info.id == wire.DEFAULT_CONTEXT and fields.flag("running")
            self.contexts.append(info)
        if self.kernel and not running:
            self.kernel.abandon(KernelStopped("The snapshot has no running kernel."))
            self.kernel = None

    @staticmethod
    async def _leave_saved_cell(kernel: KernelConnection) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(kernel.saved_cell.ended.wait(), patience(1))
            return
        # A cell that was running when its machine was replaced may have ended, unheard, before the snapshot.
        kernel.may_be_busy()
        for _ in range(3):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(kernel.caught_up(), patience(10))
                return
            await kernel.interrupt()  # it wasn't in a magic, or a bare `except` caught the cell's end
        raise MachineError(
            "The snapshot's own cell won't end", "call %snapshot outside any `try` that catches all"
        )

    async def start_kernel(
        self, info: ContextInfo, on_lost: Callable[[MachineError], None], *, template: bool = False
    ) -> KernelConnection:
        """A context's kernel, started unless it runs. `on_lost` hears of one that ended while no host listened."""
        machine = self.machine
        args = {
            "context": info.id,
            "language": info.language,
            "cwd": "" if info.id == wire.DEFAULT_CONTEXT else info.cwd,
            "preload": preload.in_every_kernel(machine.runtime),
            "template": template,
        }
        answer = (await machine.call("kernels.start", args, seconds=600)).data
        info.cwd = Answer(answer).path("cwd")
        if "lost" in answer:
            on_lost(exit_error(machine, field_of(answer, "lost")))
        if "failed" in answer:
            raise self._start_failure(field_of(answer, "failed"))
        kernel = KernelConnection(machine, info.id)
        if not answer.get("new"):
            kernel.may_be_busy()
        if info.id == wire.DEFAULT_CONTEXT:
            self.kernel = kernel
        return kernel

    def _start_failure(self, ending: Json) -> KernelStartFailed:
        exited = exit_error(self.machine, ending)
        lines = re.sub(r"[^\x20-\x7e\n]", "", str(ending.get("log", ""))[-2000:]).strip().splitlines()
        said = f" ({' '.join(lines[-1].split())[-300:]})" if lines else ""
        return KernelStartFailed(f"{exited.cause} as it started{said}", exited.cure)

    async def stop_kernel(self, context: str, *, remove: bool = False) -> None:
        """Kill a context's kernel, and all that its kernels have started."""
        await self.machine.call("kernels.stop", {"context": context, "remove": remove}, seconds=120)

    async def stop_all(self) -> None:
        """Kill every process of the user's, and forget the contexts."""
        await self.machine.call("kernels.stop_all", seconds=120)

    def moment(self, cell: str = "", **facts: Any) -> Moment:
        """Where the default context is. A copy drops what any other says until the host speaks to it."""
        pending = [*(self.kernel.pending if self.kernel else ()), *filter(None, [cell])]
        return Moment("cell" if cell else "idle", cell, pending, **facts)

    def refuse_magics(self) -> None:
        self.handler = _refuse

    async def _serve(self, channel: Channel) -> None:
        while True:
            try:
                return await self._take_requests(channel)
            except TooLarge as error:
                await channel.send({"error": str(error), "kind": RequestRefused.__name__})

    async def _take_requests(self, channel: Channel) -> None:
        async for request in channel:
            if request.data.get("op") == "exited":  # the last word of a sandboxd that ends with its Python
                self._end(MachineError(exit_error(self.machine, request.data).cause))
            elif self._serving.locked():
                raise MachineError("The guest made two requests at once, so its machine was stopped.")
            else:
                await self._serving.acquire()
                # A task of its own, so that the kernel's death is heard of during a long fork.
                self.machine.tasks.spawn(self._answer(channel, request))

    async def _answer(self, channel: Channel, request: Reply) -> None:
        try:
            try:
                answer = await self.handler(request)
            except Exception as failure:
                error = as_error(failure)
                answer = Reply({"error": str(error), "kind": type(error).__name__}, [])
            if answer:
                await channel.send(answer.data, *answer.blobs)
        finally:
            self._serving.release()

    def _end(self, error: MachineError) -> None:
        if not self.ended:
            self.ended = error
            self.on_end(error)
            if self.kernel:
                self.kernel.end(error)
