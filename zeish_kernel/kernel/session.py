"""The conversation with the ipykernel of one machine."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from zeish_guest import wire
from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import MachineError, RequestRefused, ZeishError
from zeish_kernel.kernel.message import Json, Message, error_content, execute_request
from zeish_kernel.link import Channel, Reply
from zeish_kernel.machine.machine import KEPT, Machine
from zeish_kernel.store.records import Moment

CHANNELS = ("shell", "control", "stdin", "iopub")
Listener = Callable[[str, Message], Awaitable[None]]
"""Takes each message of the guest but replies and idles, which go to their exchange. Waiting slows the guest."""
Handler = Callable[[Reply], Awaitable[Reply | None]]


class KernelExited(MachineError):
    """The Python process ended, in a machine that still runs."""

    def __init__(self, message: str, *, clean: bool) -> None:
        super().__init__(message)
        self.clean = clean


class Exchange:
    """A request under way. It ends when its reply and its idle have both come, or when the host says so."""

    def __init__(self, request: Message) -> None:
        self.request = request
        self.reply: Message | None = None
        self.busy = False
        self.idle = False
        self.running = asyncio.Event()
        """The kernel has begun to execute it, and so would hear an interrupt."""
        self.replied = asyncio.Event()
        """Its reply has come, or never will."""
        self.no_files = False
        """The guest said with the reply that its workspace has no changes."""
        self.ended = asyncio.Event()

    def end(self, reply: Message | None = None) -> None:
        self.reply = reply or self.reply
        self.running.set()
        self.replied.set()
        self.ended.set()


async def _drop(channel: str, message: Message) -> None:
    pass


async def _refuse(request: Reply) -> Reply:
    raise RequestRefused("Magics don't work inside a clone", "use `%%fork --keep` to save one")


class Session:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.listener: Listener = _drop
        self.handler: Handler = _refuse
        """Answers a magic's request; with None, it leaves the magic waiting."""
        self.exchanges: dict[str, Exchange] = {}
        self.ended: asyncio.Future[MachineError] = asyncio.get_running_loop().create_future()
        """Why its kernel or its machine is gone."""
        self.serving = asyncio.Lock()
        """Held while a magic's request is handled."""
        moment = machine.node.manifest.moment if machine.node.memory else Moment()
        self._stale = set(moment.pending)
        self._old_cell = Exchange(Message({"msg_id": moment.cell}, {}, {}, {}))
        if not moment.cell:
            self._old_cell.end()
        self._channels = {name: machine.open(f"jupyter.{name}", wire.MAX_MESSAGE) for name in CHANNELS}
        for name, channel in self._channels.items():
            machine.tasks.spawn(self._read(name, channel))
        machine.tasks.spawn(self._serve(machine.open("requests", wire.MAX_MESSAGE)))
        machine.died.add_done_callback(lambda died: self._end(died.result()))

    async def wake(self, args: dict[str, Any], *blobs: bytes) -> Reply:
        """Connect to a loaded machine, and have it leave the cell that it was saved in."""
        machine = self.machine
        call = asyncio.ensure_future(machine.call("wake", args, *blobs, seconds=120))
        try:
            await asyncio.sleep(0)  # so that the call is queued, and leaves with the hello
            await machine.greet()
            reply = await call
        finally:
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)
        for _ in range(3):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._old_cell.ended.wait(), patience(10))
                return reply
            await self.interrupt()  # a bare `except` caught the cell's end
        raise MachineError(
            "The snapshot's own cell won't end", "call %snapshot outside any `try` that catches all"
        )

    def send(self, channel: str, message: Message) -> None:
        self._channels[channel].post(wire.pack(message.parts()))

    def begin(self, channel: str, request: Message, *, sent_as: Message | None = None) -> Exchange:
        """Send a request, or a variant of it. If the kernel is gone, the exchange ends with no reply."""
        exchange = Exchange(request)
        if self.ended.done():
            exchange.end()
        else:
            self._stale.discard(request.id)
            self.exchanges[request.id] = exchange
            self.send(channel, sent_as or request)
        return exchange

    async def ask(self, channel: str, request: Message) -> Message:
        """The reply to a request of the host's own."""
        exchange = self.begin(channel, request)
        await exchange.ended.wait()
        if exchange.reply:
            return exchange.reply
        raise (
            self.ended.result()
            if self.ended.done()
            else MachineError(f"The kernel ignored `{request.kind}`.")
        )

    async def execute(self, code: str, *, store_history: bool = True) -> Message:
        return await self.ask("shell", execute_request(code, store_history=store_history))

    async def interrupt(self) -> None:
        await self.machine.call("kernel.interrupt")

    def moment(self, cell: str = "", **facts: Any) -> Moment:
        pending = [*self.exchanges, *filter(None, [cell])]
        return Moment("cell" if cell else "idle", cell, pending, **facts)

    def silence(self) -> None:
        """This machine has been replaced: nothing more that it says or asks reaches anyone."""
        self.listener, self.handler = _drop, _refuse

    async def _read(self, name: str, channel: Channel) -> None:
        while (raw := await channel.read()) is not None:
            try:
                message = Message.from_parts(wire.unpack(raw))
            except wire.ProtocolError as error:
                raise MachineError(f"The guest sent {error}, so its machine was stopped.") from None
            del raw
            if "zeish_too_large" in message.metadata:
                message = _too_large(name, message)
            await self._route(name, message)
        raise MachineError(f"The guest closed its {name} channel, so its machine was stopped.")

    async def _route(self, name: str, message: Message) -> None:
        parent = message.parent_id
        if name == "stdin" and message.kind != "input_request":
            return
        if parent in self._stale:
            if message.is_idle:
                self._stale.discard(parent)
                if parent == self._old_cell.request.id:
                    self._old_cell.end()
            elif name == "iopub" and message.kind.startswith("comm_"):
                await self.listener(name, replace(message, parent={}))
            return
        exchange = self.exchanges.get(parent)
        if exchange is None:
            # A status or a reply here would be the second one that its request gets.
            if name == "iopub" and message.kind not in ("status", "iopub_welcome"):
                await self.listener(name, message)
            return
        message.parent = exchange.request.header
        if name in ("shell", "control"):
            # Clients take any message here as the reply, so it must be screened as one.
            message.header["msg_type"] = exchange.request.kind.removesuffix("_request") + "_reply"
            exchange.no_files = message.metadata.pop("zeish_no_files", None) is True
            exchange.reply = exchange.reply or message
            exchange.replied.set()
        elif name == "iopub" and message.is_idle:
            exchange.idle = True
            if not exchange.reply:
                # ipykernel gives no reply to what it doesn't know, nor if an interrupt hits its own code.
                wait = patience(5) if exchange.request.kind.endswith("_request") else 0
                asyncio.get_running_loop().call_later(wait, self._finish, exchange)
        else:
            if message.kind == "execute_input":
                exchange.running.set()
            exchange.busy |= message.kind == "status"
            await self.listener(name, message)
        if exchange.reply and exchange.idle:
            self._finish(exchange)

    def _finish(self, exchange: Exchange) -> None:
        if self.exchanges.get(exchange.request.id) is exchange:
            del self.exchanges[exchange.request.id]
        exchange.end()

    async def _serve(self, channel: Channel) -> None:
        async for request in channel:
            if request.data.get("op") == "exited":
                self._end(self._exit(request.data))
            elif self.serving.locked():
                raise MachineError("The guest made two requests at once, so its machine was stopped.")
            else:
                await self.serving.acquire()
                # A task of its own, so that the kernel's death is heard of during a long fork.
                self.machine.tasks.spawn(self._answer(channel, request))

    async def _answer(self, channel: Channel, request: Reply) -> None:
        try:
            try:
                answer = await self.handler(request)
            except ZeishError as error:
                answer = Reply({"error": str(error), "kind": type(error).__name__}, [])
            if answer:
                await channel.send(answer.data, *answer.blobs)
        finally:
            self.serving.release()

    def _exit(self, news: Json) -> KernelExited:
        if news.get("out_of_memory"):
            return KernelExited(self.machine.out_of_memory(), clean=False)
        code = news.get("code")
        how = f"exited with status {code!r:.20}"
        if isinstance(code, int) and -code in signal.valid_signals() and -code < signal.SIGRTMIN:
            how = f"was killed by {signal.Signals(-code).name}"
        return KernelExited(f"The kernel's Python {how}: restart the kernel. {KEPT}", clean=code == 0)

    def _end(self, error: MachineError) -> None:
        if not self.ended.done():
            self.ended.set_result(error)
            self._old_cell.end()
            self.abandon()

    def abandon(self) -> None:
        """End every exchange as it stands."""
        for exchange in list(self.exchanges.values()):
            self._finish(exchange)


def _too_large(channel: str, message: Message) -> Message:
    text = f"A `{message.kind}` message of over {wire.MAX_MESSAGE >> 20} MiB was dropped: write it to a file."
    if channel == "iopub":
        header = {**message.header, "msg_type": "stream"}
        return Message(header, message.parent, {}, {"name": "stderr", "text": text + "\n"})
    return Message(message.header, message.parent, {}, {"status": "error", **error_content("TooLarge", text)})
