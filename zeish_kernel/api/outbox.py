"""One side of a remote kernel's frames, which arrive once and in order however often the connection is lost."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable

from zeish_guest.wire import ProtocolError
from zeish_kernel.api import frames
from zeish_kernel.kernel.message import Json, Message

Subject = Message | Json | bytes
_ACK_BYTES = 1 << 20
_OVERHEAD = 200


class Outbox:
    """It keeps each frame until the other side has acknowledged it."""

    def __init__(self) -> None:
        self.received = 0
        """How many of the other side's frames have come."""
        self.backlog = 0
        """The bytes that it keeps."""
        self._unsent: deque[bytes] = deque()
        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged = self._owed = 0
        self._is_closed = False
        self._changed = asyncio.Event()

    def put(self, name: str, subject: Subject) -> None:
        self._unsent.append(frame := frames.encode(name, subject))
        self.backlog += len(frame) + _OVERHEAD
        self.wake()

    def close(self) -> None:
        """`pump` returns once all is sent."""
        self._is_closed = True
        self.wake()

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    def take(self, frame: str | bytes, most: float = math.inf) -> tuple[str, Subject]:
        """Count a frame of the other side's, and read it as `frames.decode` does."""
        name, subject = frames.decode(frame, most)
        if name == frames.ACK and isinstance(subject, dict):
            self._acknowledge(subject.get("received"))
        else:
            self.received += 1
            self._owed += len(frame) + _OVERHEAD
        if name == frames.ACK or self._owed >= _ACK_BYTES:
            self.wake()
        return name, subject

    def _acknowledge(self, count: object) -> None:
        if type(count) is not int or not 0 <= count - self._acknowledged <= len(self._unacknowledged):
            raise ProtocolError("a count of frames that weren't sent")
        while self._acknowledged < count:
            self._acknowledged += 1
            self.backlog -= len(self._unacknowledged.popleft()) + _OVERHEAD

    async def pump(self, write: Callable[[bytes], Awaitable[object]], theirs: object) -> None:
        """Send over a new connection, whose other end has received `theirs`. No other `pump` may be running."""
        self._acknowledge(theirs)
        self._unsent.extendleft(reversed(self._unacknowledged))
        self._unacknowledged.clear()
        while self._unsent or not self._is_closed:
            if self._owed >= _ACK_BYTES:
                self._owed = 0
                await write(frames.encode(frames.ACK, {"received": self.received}))
            elif self._unsent:
                self._unacknowledged.append(frame := self._unsent.popleft())
                await write(frame)
            else:
                await self.changed()
