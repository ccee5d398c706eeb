"""The Jupyter conversation with one kernel, over a machine's link."""

from __future__ import annotations

import asyncio
import signal
from dataclasses import replace

from zeish_guest import last_cell, wire
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.fields import field_of
from zeish_kernel.base.sizes import format_size
from zeish_kernel.errors import GuestError, MachineError
from zeish_kernel.kernel import advice
from zeish_kernel.kernel.kernel import KernelExited, Listener, PendingRequest
from zeish_kernel.kernel.message import ENVS, TOO_LARGE, Json, Message, error_content, silent_request
from zeish_kernel.link import Channel
from zeish_kernel.machine.machine import Machine
from zeish_kernel.store.records import Moment

_LONGEST_ENDING = 4 << 20


async def _drop(channel: str, message: Message) -> None:
    pass


class KernelConnection:
    """A `Kernel`, where its methods are described. It lasts as long as that one process."""

    def __init__(self, machine: Machine, context: str, saved: Moment | None = None) -> None:
        """`saved` says what the kernel was doing when its machine was saved."""
        saved = saved or Moment()
        self.listener: Listener = _drop
        self.pending: dict[str, PendingRequest] = {}
        self.ended: asyncio.Future[MachineError] = asyncio.get_running_loop().create_future()
        self.saved_cell = PendingRequest(Message({"msg_id": saved.cell}, {}, {}, {}))
        """The cell inside which this copy of the machine woke."""
        if not saved.cell:
            self.saved_cell.end()
        self._machine = machine
        self._context = context
        self._stale = set(saved.pending)
        self._marker: PendingRequest | None = None
        self._expected: MachineError | None = None
        self._ending: Json | None = None
        self._channels = {
            name: machine.open(wire.jupyter_channel(name, context), wire.MAX_MESSAGE)
            for name in wire.JUPYTER_CHANNELS
        }
        self._reading = set(self._channels)
        for name, channel in self._channels.items():
            machine.tasks.spawn(self._read(name, channel))
        machine.died.add_done_callback(self._machine_died)

    def send(self, channel: str, message: Message) -> None:
        self._channels[channel].post(wire.pack(message.parts()))

    def begin(self, channel: str, request: Message, *, sent_as: Message | None = None) -> PendingRequest:
        pending = PendingRequest(request)
        if self.ended.done():
            pending.unread = True
            pending.end()
        else:
            if ENVS in request.metadata and (code := self._machine.sandboxd.before_envs()):
                self.begin(channel, silent_request(code))
            self.send(channel, sent_as or request)
            self._stale.discard(request.id)
            self.pending[request.id] = pending
        return pending

    async def interrupt(self) -> None:
        if not self.ended.done():
            await self._machine.call("kernel.interrupt", {"context": self._context})

    def may_be_busy(self) -> None:
        """A kernel answers its shell's requests in order, so the answer to a new one marks the end of the old."""
        self._marker = self.begin("shell", Message.new("kernel_info_request", {}))

    async def caught_up(self) -> None:
        if self._marker:
            await self._marker.ended.wait()

    def expect_end(self, reason: MachineError) -> None:
        self._expected = reason

    def abandon(self, reason: MachineError) -> None:
        self.listener = _drop
        self.end(reason)
        if self._expected:  # its machine goes on, and might keep half-sent messages in these for ever
            for channel in self._channels.values():
                channel.close(discard=True)

    def _machine_died(self, died: asyncio.Future[MachineError]) -> None:
        self.end(died.result())

    def end(self, reason: MachineError) -> None:
        """End every request as it stands."""
        if not self.ended.done():
            self.ended.set_result(reason)
            self._machine.died.remove_done_callback(self._machine_died)
            self.saved_cell.end()
            for pending in list(self.pending.values()):
                self._finish(pending)

    async def _read(self, name: str, channel: Channel) -> None:
        while (raw := await channel.read()) is not None:
            try:
                parts, room = wire.unpack(raw), self._machine.link.wire.room
                most = 0 if isinstance(raw, wire.Cut) else room
                del raw
                if len(parts) == 1 and name == "iopub":
                    self._ending = wire.load_object(parts[0][:_LONGEST_ENDING])
                    continue
                message = Message.from_parts(parts, most)
            except wire.ProtocolError as error:
                raise MachineError(f"The guest sent {error}, so its machine was stopped.") from None
            del parts
            await self._machine.link.pace(message.weight)
            if TOO_LARGE in message.metadata:
                message = _too_large(name, message, int(min(room, wire.MAX_MESSAGE)))
            await self._route(name, message)
        self._reading.remove(name)
        if self.ended.done():
            return
        if name == "iopub" and self._ending is None:
            raise GuestError(f"The guest closed its {name} channel, so its machine was stopped.")
        if self._ending is not None and not self._reading:
            await self._take_last_cell(field_of(self._ending, "cell"))
            self.end(self._expected or exit_error(self._machine, self._ending))

    async def _take_last_cell(self, record: Json) -> None:
        """Show what the dead kernel had yet to send, and mark the requests that it never began."""
        if not isinstance(last := record.get("request"), str):
            return
        for pending in self.pending.values():
            pending.unread = pending.message.id != last and not (pending.running.is_set() or pending.reply)
        if cell := self.pending.get(last):
            for stream in last_cell.STREAMS:
                written, end = (field_of(record, stream).get(name) for name in ("written", "end"))
                if (
                    type(written) is int
                    and isinstance(end, str)
                    and (lost := written - cell.printed[stream]) > 0
                ):
                    content = {"name": stream, "text": end[-lost:]}
                    await self.listener("iopub", Message.new("stream", content, cell.message))

    async def _route(self, name: str, message: Message) -> None:
        parent = message.parent_id
        if name == "stdin" and message.kind != "input_request":
            return
        if parent in self._stale:
            if message.is_idle:
                self._stale.discard(parent)
                if parent == self.saved_cell.message.id:
                    self.saved_cell.end()
            elif name == "iopub" and message.kind.startswith("comm_"):
                await self.listener(name, replace(message, parent={}))
            return
        pending = self.pending.get(parent)
        if pending is None:
            # A status or a reply here would be the second one that its request gets.
            if name == "iopub" and message.kind not in ("status", "iopub_welcome"):
                await self.listener(name, message)
            return
        message.parent = pending.message.header
        if name in ("shell", "control"):
            # Clients take any message here as the reply, so it must be screened as one.
            message.header["msg_type"] = pending.message.kind.removesuffix("_request") + "_reply"
            pending.no_files = message.metadata.pop("zeish_no_files", None) is True
            pending.reply = pending.reply or message
            pending.replied.set()
        elif name == "iopub" and message.is_idle:
            pending.idle = True
            if not pending.reply:
                # ipykernel gives no reply to what it doesn't know, nor if an interrupt hits its own code.
                wait = patience(5) if pending.message.kind.endswith("_request") else 0
                asyncio.get_running_loop().call_later(wait, self._finish, pending)
        else:
            if message.kind == "execute_input":
                pending.running.set()
            elif message.kind == "stream":
                stream = "stderr" if message.content.get("name") == "stderr" else "stdout"
                pending.printed[stream] += len(str(message.content.get("text", "")))
            await self.listener(name, message)
        if pending.reply and pending.idle:
            self._finish(pending)

    def _finish(self, pending: PendingRequest) -> None:
        if self.pending.get(pending.message.id) is pending:
            del self.pending[pending.message.id]
        pending.end()


def exit_error(machine: Machine, ending: Json) -> KernelExited:
    """sandboxd's word on how a kernel ended, as an error."""
    if ending.get("out_of_memory"):
        error = machine.out_of_memory()
        return KernelExited(error.cause, error.cure)
    code = ending.get("code")
    if code == -signal.SIGILL:
        return KernelExited(*advice.illegal_instruction(machine.platform.vmm))
    how = f"exited with status {code!r:.20}"
    if isinstance(code, int) and -code in signal.valid_signals() and -code < signal.SIGRTMIN:
        how = f"was killed by {signal.Signals(-code).name}"
    return KernelExited(f"The kernel's Python {how}.")


def _too_large(channel: str, message: Message, most: int) -> Message:
    text = f"A `{message.kind}` message that takes over {format_size(most)} was dropped: write it to a file."
    if channel == "iopub":
        header = {**message.header, "msg_type": "stream"}
        return Message(header, message.parent, {}, {"name": "stderr", "text": text + "\n"})
    return Message(message.header, message.parent, {}, {"status": "error", **error_content("TooLarge", text)})
