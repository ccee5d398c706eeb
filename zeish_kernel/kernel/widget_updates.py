"""What the host must know of ipywidgets, to replace a machine while a widget is being used.

A page sends one update at a time, and holds the next until that has been handled. So after a restore
it may still send a slider's position, or a drawing, that belongs to the state which was left.
"""

from __future__ import annotations

import asyncio
import math
import time

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.fields import field_of
from zeish_kernel.kernel.message import Message

_QUIET_SECONDS = 0.5
_MOST_SECONDS = 3
_MOST_CAPTURING = 100


def is_update(message: Message) -> bool:
    return message.kind == "comm_msg" and field_of(message.content, "data").get("method") == "update"


def is_users(message: Message) -> bool:
    """Whether a client's message may be a person's use of a widget, which runs callbacks."""
    data = field_of(message.content, "data")
    is_own = data.get("method") == "update" and field_of(data, "state").keys() <= {"outputs", "msg_id"}
    return (
        message.kind == "comm_msg" and not is_own and not str(data.get("method")).startswith("request_state")
    )


class WidgetUpdates:
    def __init__(self) -> None:
        self.dropping = False
        self._last = -math.inf
        self._capturing: dict[str, str] = {}
        """By an Output widget's comm, the request whose messages it takes."""

    def seen(self, update: Message) -> None:
        """One has passed, in either direction."""
        self._last = time.monotonic()
        comm, state = (
            str(update.content.get("comm_id"))[:255],
            field_of(field_of(update.content, "data"), "state"),
        )
        if "msg_id" in state:
            self._capturing.pop(comm, None)
            if state["msg_id"] and len(self._capturing) < _MOST_CAPTURING:
                self._capturing[comm] = str(state["msg_id"])[:255]

    def captures(self, request: str) -> bool:
        """Whether a widget, and not its cell, now shows that request's output."""
        return request in self._capturing.values()

    def releases(self, request: Message) -> list[Message]:
        """What must precede the idle of a request that was cut short, or an Output widget would swallow that."""
        data = {"method": "update", "state": {"msg_id": ""}, "buffer_paths": []}
        comms = [comm for comm, captured in self._capturing.items() if captured == request.id]
        return [Message.new("comm_msg", {"comm_id": comm, "data": data}, request) for comm in comms]

    async def drain(self, were_pending: bool) -> None:
        """Drop updates until the page is quiet. Where no widget is in use, this doesn't wait."""
        if were_pending:
            self._last = time.monotonic()
        deadline, self.dropping = time.monotonic() + patience(_MOST_SECONDS), True
        try:
            while (left := min(self._last + patience(_QUIET_SECONDS), deadline) - time.monotonic()) > 0:
                await asyncio.sleep(left)
        finally:
            self.dropping = False
