"""The host's end of a link, on asyncio."""

from __future__ import annotations

import asyncio
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from zeish_guest import wire
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.fields import Fields
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.weight import weight
from zeish_kernel.errors import GuestError, MachineError

CALL_LIMIT = 16 << 20
"""The largest message that a call takes from the guest, unless it says otherwise."""
_FIRST_PROBE_SECONDS = 0.5
_BURST_SECONDS = 2
_CALL_WEIGHT = 4
"""A call's answer may weigh so many times the link's room, since a listing has many short values."""


class TooLarge(GuestError):
    """A message was dropped, and its channel goes on."""


class Reply(NamedTuple):
    """A message of a call. All of it is the guest's word: check types and sizes before use."""

    data: dict[str, Any]
    blobs: list[bytes]


class Weighed(Reply):
    """One on a server."""

    weight: int
    """The memory that its data takes."""


class Channel:
    """An open channel. As a context manager it closes at once, which tells the guest to stop."""

    def __init__(self, link: Link, channel: wire.Channel) -> None:
        self._link = link
        self._wire = channel
        self._changed = asyncio.Event()

    @property
    def backlog(self) -> int:
        return self._wire.backlog

    def post(self, message: bytes) -> None:
        """Queue a raw message without waiting for room."""
        self._wire.send(message)
        self._link.flush_soon()

    async def send(self, data: dict[str, Any], *blobs: bytes, ahead: int = wire.WINDOW) -> None:
        """Queue a message, and wait while more than `ahead` is queued. Raises if the channel has ended."""
        self.post(wire.encode(data, *blobs))
        while self._wire.backlog > ahead:
            self._link.blocked[self] = ahead
            await self._wait()
        if self._wire.closed:
            self._raise_failure()

    async def read(self) -> bytes | None:
        """The next raw message, or None after a clean close."""
        if self._wire.inbox and self._link.wire.room < math.inf:
            await asyncio.sleep(0)  # a server's other sandboxes get their turn between any two
        while not self._wire.inbox:
            if self._wire.closed:
                self._raise_failure()
                return None
            await self._wait()
        message = self._wire.take()
        if self._wire.number in self._link.wire.due:
            self._link.flush_soon()
        return message

    async def receive(self) -> Reply:
        """The next message, which must come."""
        async for reply in self:
            return reply
        raise GuestError(f"The guest closed `{self._wire.name}` without an answer.")

    async def __aiter__(self) -> AsyncIterator[Reply]:
        while (message := await self.read()) is not None:
            try:
                reply = await self._decode(message)
            except wire.ProtocolError as error:
                raise GuestError(f"The guest answered `{self._wire.name}` with {error}.") from None
            yield reply

    async def _decode(self, message: bytes) -> Reply:
        room = self._link.wire.room
        first, *blobs = wire.unpack(message) or [b""]
        heavy = weight(first, _CALL_WEIGHT * room) if room < math.inf else 0
        if isinstance(message, wire.Cut) or heavy > _CALL_WEIGHT * room:
            raise TooLarge(
                f"The guest sent more in one message than the server's `--max-message` of {format_size(int(room))}",
                cure="ask for less at a time",
            )
        await self._link.pace(heavy)
        if not heavy:
            return Reply(wire.load_object(first), blobs)
        (reply := Weighed(wire.load_object(first), blobs)).weight = heavy
        return reply

    def _raise_failure(self) -> None:
        if error := self._wire.error:
            raise self._link.failure or GuestError(str(error.get("message")), str(error.get("kind"))[:80])

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()

    def close(self, *, discard: bool = False) -> None:
        self._wire.close(discard=discard)
        self._link.forget(self._wire)
        self._link.blocked.pop(self, None)
        self.wake()

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close(discard=True)


class Link:
    """A link of one epoch. Channels may be opened and written before it has connected."""

    def __init__(
        self,
        connect: Callable[[], Awaitable[socket.socket]],
        *,
        resets: bool,
        on_trouble: Callable[[MachineError | None], None],
    ) -> None:
        """`on_trouble` gets None when the stream is lost, and an error when the guest breaks the protocol."""
        self.wire = wire.Link(host=True)
        self.wire.epoch = os.urandom(8).hex()
        self.abilities: frozenset[str] = frozenset()
        self.failure: MachineError | None = None
        self.blocked: dict[Channel, int] = {}
        """Each waits for its backlog to fall to that."""
        self._connect = connect
        self._resets = resets
        self._on_trouble = on_trouble
        self._loop = asyncio.get_running_loop()
        self._channels: dict[int, Channel] = {}
        self._socket: socket.socket | None = None
        self._unsent = memoryview(b"")
        self._flush_due = self._writing = False
        self._paid_at = 0.0
        self._probing: asyncio.TimerHandle | None = None
        self._awaited: tuple[int, asyncio.Future[bool]] | None = None

    def open(self, name: str, limit: int = CALL_LIMIT) -> Channel:
        if self.failure:
            raise self.failure
        inner = self.wire.open(name, limit)
        channel = self._channels[inner.number] = Channel(self, inner)
        self.flush_soon()
        return channel

    async def pace(self, heavy: int) -> None:
        """Reading JSON holds the event loop. So on a server a guest may send its room's weight of it a second."""
        now = self._loop.time()
        self._paid_at = max(self._paid_at, now) + heavy / self.wire.room
        if (early := self._paid_at - now - _BURST_SECONDS) > 0:
            await asyncio.sleep(early)

    def forget(self, channel: wire.Channel) -> None:
        self._channels.pop(channel.number, None)
        self.flush_soon()

    async def connect(self, seconds: float) -> float:
        """Exchange hellos, which sets the guest's clock. Returns how long the guest took to answer."""
        wait = patience(0.25)
        try:
            async with asyncio.timeout(seconds):
                while True:
                    if self.failure:
                        raise self.failure
                    if self._resets or not self._socket:
                        self._drop()
                        try:
                            self._adopt(await self._connect())
                        except OSError:
                            await asyncio.sleep(0.02)
                            continue
                    began = time.time()
                    self.wire.hello({"time": began, "seed": os.urandom(32).hex()})
                    # A vsock connection made just after a load can be dead although it was accepted.
                    if await self._expect(wire.HELLO, wait if self._resets else None) and self._socket:
                        if self._resets:
                            self._probe(_FIRST_PROBE_SECONDS)
                        return time.time() - began
                    if self._socket:
                        wait *= 1.5
                    else:
                        await asyncio.sleep(0.02)
        except TimeoutError:
            raise MachineError(
                f"The guest didn't answer within {seconds:.0f} s", "on a slow host, raise ZEISH_PATIENCE"
            ) from None

    def _probe(self, seconds: float) -> None:
        """A guest may hear of a snapshot's reset after its hello. It drops the stream, and only a write shows that."""

        def probe() -> None:
            self.wire.nudge()
            self._probe(2 * seconds)
            self._flush()

        self._probing = self._loop.call_later(seconds, probe)

    async def pause(self) -> None:
        """Quiet both directions until `connect`, which must follow whether or not this succeeds."""
        self.wire.pause()
        if not await self._expect(wire.PAUSED, patience(30)):
            raise self.failure or MachineError("The guest didn't fall quiet for the snapshot", "try again")
        if self._resets:
            self._drop()

    async def _expect(self, kind: int, seconds: float | None) -> bool:
        future = self._loop.create_future()
        self._awaited = kind, future
        try:
            self._flush()
            if self._socket:
                await asyncio.wait([future], timeout=seconds)
            return future.done() and bool(future.result())
        finally:
            self._awaited = None

    def _resolve(self, kind: int | None) -> None:
        if self._awaited and not self._awaited[1].done() and kind in (None, self._awaited[0]):
            self._awaited[1].set_result(kind is not None)

    def _adopt(self, stream: socket.socket) -> None:
        if self.failure:
            stream.close()
            raise self.failure
        self._socket = stream
        self._loop.add_reader(stream, self._readable)

    def _drop(self) -> None:
        if self._probing:
            self._probing.cancel()
        if self._socket:
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
        self._socket, self._unsent, self._writing = None, memoryview(b""), False
        self.wire.new_stream()

    def _lost(self) -> None:
        self._drop()
        if self._awaited:
            self._resolve(None)
        if not self._awaited or not self._resets:
            self._on_trouble(None)

    def _readable(self) -> None:
        assert self._socket
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            return self._lost()
        try:
            for kind, subject in self.wire.receive(data):
                if kind == wire.HELLO:
                    self._greeted(subject)
                if kind in (wire.HELLO, wire.PAUSED):
                    self._resolve(kind)
                elif kind in (wire.LAST, wire.CLOSE) and subject.number in self._channels:
                    self._channels[subject.number].wake()
                    if kind == wire.CLOSE:
                        del self._channels[subject.number]
        except wire.ProtocolError as error:
            self._drop()
            return self._on_trouble(MachineError(f"The guest sent {error}, so its machine was stopped."))
        self._flush()

    def _greeted(self, greeting: dict[str, Any]) -> None:
        if "abilities" not in greeting:
            raise wire.ProtocolError("a hello that lists no abilities")
        self.abilities = frozenset(Fields(greeting).each("abilities", str))

    def flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if not self._socket:
            return
        try:
            while data := self._unsent or memoryview(self.wire.outgoing()):
                self._unsent = data
                self._unsent = data[self._socket.send(data) :]
        except BlockingIOError:
            pass
        except OSError:
            return self._lost()
        if self._unsent and not self._writing:
            self._loop.add_writer(self._socket, self._flush)
        elif self._writing and not self._unsent:
            self._loop.remove_writer(self._socket)
        self._writing = bool(self._unsent)
        for channel in [one for one, ahead in self.blocked.items() if one.backlog <= ahead]:
            del self.blocked[channel]
            channel.wake()

    def close(self, failure: MachineError) -> None:
        """End the link for good. Whoever waits on a channel gets `failure`."""
        self.failure = self.failure or failure
        self._drop()
        self._resolve(None)
        self.wire.abandon({"kind": "Stopped"})
        while self._channels:
            self._channels.popitem()[1].wake()
