"""Keeps a page's last widget updates away from the machine that a restore has just brought.

A page sends one update at a time, and holds the next until that has been handled. So after a restore
it may still send a slider's position, or a drawing, that belongs to the state which was left.
"""

from __future__ import annotations

import asyncio
import math
import time

from zeish_kernel.base.deadlines import patience
from zeish_kernel.kernel.execution import field_of
from zeish_kernel.kernel.message import Message

_QUIET_SECONDS = 0.5
_MOST_SECONDS = 3


def is_update(message: Message) -> bool:
    return message.kind == "comm_msg" and field_of(message.content, "data").get("method") == "update"


class WidgetUpdates:
    def __init__(self) -> None:
        self.dropping = False
        self._last = -math.inf

    def seen(self) -> None:
        """One has passed, in either direction."""
        self._last = time.monotonic()

    async def drain(self, were_pending: bool) -> None:
        """Drop updates until the page is quiet. Where no widget is in use, this doesn't wait."""
        if were_pending:
            self.seen()
        deadline, self.dropping = time.monotonic() + patience(_MOST_SECONDS), True
        try:
            while (left := min(self._last + patience(_QUIET_SECONDS), deadline) - time.monotonic()) > 0:
                await asyncio.sleep(left)
        finally:
            self.dropping = False
