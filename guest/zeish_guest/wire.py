"""The link's protocol, free of I/O. The host and the guest run this same code.

A link carries named channels of messages over one byte stream that may be replaced at any byte. Frames
are numbered and kept until they are acknowledged. Each stream opens with a hello, and then repeats what
is unacknowledged. A hello with a new epoch, as after a restore, starts clean. Only the host opens
channels, so a guest can make it hold no more than the windows and limits of those.
"""

from __future__ import annotations

import json
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeVar

VERSION = 1
MAX_FRAME = 64 * 1024
WINDOW = 512 * 1024
"""What a channel may send ahead of its reader. This is the most that another channel waits behind."""
MAX_MESSAGE = 256 * 1024 * 1024
_SMALL = 2 * 1024 * 1024
"""A message up to this size needs none of its link's `room`."""
MAX_PARTS = 1 << 16
SHELL_TAG = "zeish shell"
DEFAULT_CONTEXT = "default"
COUNT = "zeish_count"
"""In a cell's metadata: the least number that it may have, as the host has numbered other cells."""
FORMS = "zeish_forms"
"""The key in a cell's metadata that lists which of these media types its results should have too."""
DATA_FORM, CHART_FORM, VALUE_FORM = (
    f"application/vnd.zeish.{name}+json" for name in ("data", "chart", "value")
)
STANDALONE_PORT = 1019
"""See `standalone.py`."""
JUPYTER_CHANNELS = ("shell", "control", "stdin", "iopub")

# Kinds of frame. Those from OPEN on are numbered.
HELLO, ACK, PAUSE, PAUSED, OPEN, MORE, LAST, CREDIT, CLOSE = range(1, 10)
HEADER = struct.Struct("!BIIQQ")  # kind, channel, length, number, the last number received
_OVERHEAD = 128  # charged for each frame, so that empty ones fill a window too
_MAX_UNACKED = 2 * WINDOW
_ACK_AFTER = WINDOW // 4

Bytes = TypeVar("Bytes", bytes, memoryview)


class ProtocolError(Exception):
    """The other side broke the protocol. The link can't go on."""


class Cut(bytes):
    """The first frame of a message for which its link had no room."""


def jupyter_channel(name: str, context: str) -> str:
    """The link's channel for one of Jupyter's. It leads to the kernel that the context has when it is opened."""
    return f"jupyter.{name}" if context == DEFAULT_CONTEXT else f"jupyter.{name}@{context}"


def pack(parts: Sequence[bytes]) -> bytes:
    """Several byte strings as one message."""
    return b"".join([struct.pack(f"!{len(parts) + 1}I", len(parts), *map(len, parts)), *parts])


def unpack(message: Bytes) -> list[Bytes]:
    count = int.from_bytes(message[:4], "big")
    at = 4 + 4 * count
    if count > MAX_PARTS or at > len(message):
        raise ProtocolError("a message with an impossible number of parts")
    parts = []
    for length in struct.unpack_from(f"!{count}I", message, 4):
        parts.append(message[at : at + length])
        at += length
    if at != len(message) and not isinstance(message, Cut):
        raise ProtocolError("a message whose parts don't add up to its size")
    return parts


def load_object(data: bytes) -> dict[str, Any]:
    """ipykernel sends a file's name that isn't UTF-8 as its raw bytes, and Jupyter's clients replace those."""
    try:
        value = json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ProtocolError("something else where a JSON object belongs")
    return value


def encode(data: dict[str, Any], *blobs: bytes) -> bytes:
    """The message of a call: a JSON object, then any opaque bytes."""
    return pack([json.dumps(data).encode(), *blobs])


def decode(message: bytes) -> tuple[dict[str, Any], list[bytes]]:
    first, *blobs = unpack(message) or [b""]
    return load_object(first), blobs


class Channel:
    """One two-way stream of messages, with its own back-pressure."""

    def __init__(self, link: Link, number: int, name: str, limit: int) -> None:
        self._link = link
        self.number = number
        self.name = name
        self.limit = limit
        self.inbox: deque[bytes] = deque()
        self.backlog = 0
        """Bytes given to `send` that have not left yet."""
        self.closed = False
        self.error: dict[str, Any] = {}
        """What the other side closed with."""
        self._outbox: deque[memoryview] = deque()
        self._farewell: bytes | None = None
        self._credit = WINDOW
        self._pieces: list[bytes] = []
        self._pieces_size = 0
        self._is_cut = False
        self._held = 0  # received behind unread messages
        self._owed = 0  # read, and not yet credited to the sender

    def send(self, message: bytes) -> None:
        if not self.closed:
            self._outbox.append(memoryview(message))
            self.backlog += len(message)
            self._link.due[self.number] = self

    def take(self) -> bytes:
        """The oldest message of a non-empty `inbox`."""
        message = self.inbox.popleft()
        if not self.inbox:
            self._release()
        return message

    def close(self, error: dict[str, Any] | None = None, *, discard: bool = False) -> None:
        """End both directions, after what was sent unless that is to be discarded."""
        if self.closed:
            return
        self.closed = True
        self._farewell = json.dumps(error or {}).encode()
        if discard:
            self._outbox.clear()
        self._link.due[self.number] = self

    def _end(self, error: dict[str, Any]) -> None:
        self.closed, self.error, self._farewell, self.backlog = True, error, None, 0
        self._outbox.clear()

    def _release(self) -> None:
        self._owed += self._held
        self._held = 0
        if self._owed >= WINDOW // 2:
            self._link.due[self.number] = self

    def _receive(self, piece: bytes, last: bool) -> None:
        self._held += len(piece) + _OVERHEAD
        if self._held + self._owed > WINDOW:
            raise ProtocolError(f"more data on `{self.name}` than its window allows")
        if not last and len(piece) != MAX_FRAME:
            raise ProtocolError("a short frame in the middle of a message")
        if not self.inbox or self.closed:
            self._release()
        if self.closed:
            return
        self._pieces.append(piece)
        self._pieces_size += len(piece)
        if self._pieces_size > self.limit:
            raise ProtocolError(f"a message on `{self.name}` of more than {self.limit >> 20} MiB")
        if self._is_cut or (self._pieces_size > _SMALL and self._link.is_crowded()):
            self._is_cut = True
            del self._pieces[1:]
        if last:
            self.inbox.append(Cut(self._pieces[0]) if self._is_cut else b"".join(self._pieces))
            self._pieces, self._pieces_size, self._is_cut = [], 0, False

    def _large(self) -> int:
        """What its large messages take, whole or not. Only the oldest in the inbox can be one."""
        sizes = (0 if self._is_cut else self._pieces_size), (len(self.inbox[0]) if self.inbox else 0)
        return sum(size for size in sizes if size > _SMALL)

    def _next_frame(self) -> tuple[int, bytes] | None:
        if self._owed >= WINDOW // 2:
            owed, self._owed = self._owed, 0
            return CREDIT, owed.to_bytes(4, "big")
        if self._outbox:
            rest = self._outbox[0]
            piece = rest[:MAX_FRAME]
            if len(piece) + _OVERHEAD > self._credit:
                return None
            self._credit -= len(piece) + _OVERHEAD
            self.backlog -= len(piece)
            if len(rest) > MAX_FRAME:
                self._outbox[0] = rest[MAX_FRAME:]
                return MORE, bytes(piece)
            self._outbox.popleft()
            return LAST, bytes(piece)
        if self._farewell is not None:
            farewell, self._farewell = self._farewell, None
            return CLOSE, farewell
        return None


Event = tuple[int, Any]
"""HELLO with its object; PAUSE or PAUSED with None; OPEN, LAST or CLOSE with the channel."""


class Link:
    """One end. Give it the bytes that arrive, and send the bytes that it gives."""

    def __init__(self, *, host: bool) -> None:
        self._host = host
        self.epoch = ""
        self.channels: dict[int, Channel] = {}
        self.due: dict[int, Channel] = {}
        """Channels that may have a frame to send, in turn."""
        self.room = float("inf")
        """What the large messages that nobody has read may take together. One that passes it is `Cut`."""
        self._opening: deque[Channel] = deque()
        self._unacked: deque[tuple[int, int, int, bytes]] = deque()
        self._unacked_size = self._sent = self._received = self._unconfirmed = self._last_channel = 0
        self._buffer = b""
        self._urgent: list[bytes] = []
        self._mute = True

    def open(self, name: str, limit: int = MAX_MESSAGE) -> Channel:
        self._last_channel += 1
        channel = self.channels[self._last_channel] = Channel(self, self._last_channel, name, limit)
        self._opening.append(channel)
        return channel

    def is_crowded(self) -> bool:
        return sum(channel._large() for channel in self.channels.values()) > self.room

    def new_stream(self) -> None:
        """Forget half-carried frames of the stream before, and say nothing until `hello`."""
        self._buffer, self._urgent, self._mute = b"", [], True

    def hello(self, greeting: dict[str, Any]) -> None:
        body = json.dumps({**greeting, "version": VERSION, "epoch": self.epoch}).encode()
        self._urgent += [self._frame(HELLO, 0, 0, body), *(self._frame(*frame) for frame in self._unacked)]
        self._mute = False

    def pause(self) -> None:
        """Say nothing more until `hello`. Once both ends have, a snapshot finds no frame half-carried."""
        self._urgent.append(self._frame(PAUSE if self._host else PAUSED, 0, 0, b""))
        self._mute = True

    def nudge(self) -> None:
        """Send a frame that says nothing new."""
        self._unconfirmed = _ACK_AFTER

    def outgoing(self) -> bytes:
        """The next bytes to send. Ask only when the stream can take more."""
        frames, self._urgent = self._urgent, []
        size = 0
        while not self._mute and size < 4 * MAX_FRAME and self._unacked_size < _MAX_UNACKED:
            if self._opening:
                channel = self._opening.popleft()
                kind, body = OPEN, channel.name.encode()
            elif self.due:
                channel = self.due.pop(next(iter(self.due)))
                found = channel._next_frame()
                if not found:
                    continue
                kind, body = found
                self.due[channel.number] = channel
                if kind == CLOSE:
                    self.channels.pop(channel.number, None)
            else:
                break
            self._sent += 1
            self._unacked.append((kind, channel.number, self._sent, body))
            self._unacked_size += len(body) + _OVERHEAD
            size += len(body) + _OVERHEAD
            frames.append(self._frame(kind, channel.number, self._sent, body))
        if not self._mute and self._unconfirmed >= _ACK_AFTER:
            frames.append(self._frame(ACK, 0, 0, b""))
        return b"".join(frames)

    def _frame(self, kind: int, channel: int, number: int, body: bytes) -> bytes:
        self._unconfirmed = 0
        return HEADER.pack(kind, channel, len(body), number, self._received) + body

    def receive(self, data: bytes | memoryview) -> list[Event]:
        buffer = self._buffer + data
        events: list[Event] = []
        at = 0
        while len(buffer) - at >= HEADER.size:
            kind, channel, length, number, ack = HEADER.unpack_from(buffer, at)
            if length > MAX_FRAME or not HELLO <= kind <= CLOSE:
                raise ProtocolError(f"a frame of kind {kind} and {length} bytes")
            end = at + HEADER.size + length
            if end > len(buffer):
                break
            # A view saves a copy but holds its whole buffer, which only a guest can afford.
            source: Any = memoryview(buffer) if kind == MORE and not self._host else buffer
            body, at = source[end - length : end], end
            if kind == HELLO:
                self._greeted(load_object(body), events)
            self._acknowledged(ack)
            if kind in (PAUSE, PAUSED):
                events.append((kind, None))
            elif kind >= OPEN and number > self._received:
                if number != self._received + 1:
                    raise ProtocolError(f"frame {number} after frame {self._received}")
                self._received = number
                self._unconfirmed += length + _OVERHEAD
                self._deliver(kind, channel, body, events)
        self._buffer = buffer[at:]
        return events

    def _greeted(self, greeting: dict[str, Any], events: list[Event]) -> None:
        if greeting.get("epoch") != self.epoch:
            if self._host:
                raise ProtocolError("a hello from another epoch")
            self.epoch = greeting["epoch"]
            events += [(CLOSE, channel) for channel in self.abandon({"kind": "NewEpoch"})]
            self._unacked.clear()
            self._unacked_size = self._sent = self._received = 0
        events.append((HELLO, greeting))

    def abandon(self, error: dict[str, Any]) -> list[Channel]:
        """End every channel without a word to the other side."""
        channels = list(self.channels.values())
        for channel in channels:
            channel._end(error)
        self.channels.clear()
        self.due.clear()
        self._opening.clear()
        return channels

    def _acknowledged(self, ack: int) -> None:
        if ack > self._sent:
            raise ProtocolError(f"an acknowledgement of frame {ack}, which was never sent")
        while self._unacked and self._unacked[0][2] <= ack:
            self._unacked_size -= len(self._unacked.popleft()[3]) + _OVERHEAD

    def _deliver(self, kind: int, number: int, body: bytes, events: list[Event]) -> None:
        if kind == OPEN:
            if self._host:
                raise ProtocolError("a channel opened by the guest")
            self.channels[number] = Channel(self, number, body.decode(), 1 << 32)
            events.append((OPEN, self.channels[number]))
            return
        channel = self.channels.get(number)
        if channel is None:
            return  # it crossed our CLOSE
        if kind == CREDIT:
            channel._credit += int.from_bytes(body, "big")
            if channel._credit > WINDOW:
                raise ProtocolError("credit for data that was never sent")
            self.due[number] = channel
        elif kind == CLOSE:
            channel._end(load_object(body))
            del self.channels[number]
            events.append((CLOSE, channel))
        else:
            channel._receive(body, kind == LAST)
            if kind == LAST:
                events.append((LAST, channel))
