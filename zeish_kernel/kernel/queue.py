"""The requests that wait for a context's main shell.

Run All sends every cell at once. In the guest they would enter each snapshot, and a %restore would run them
again, so they wait here and go in one at a time. That makes `stop_on_error` the host's job too.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

from zeish_kernel.kernel.message import Message


class RequestQueue:
    def __init__(self) -> None:
        self._waiting: deque[Message] = deque()
        self._changed = asyncio.Event()
        self.holders = 0
        """While it has any, `pop` gives nothing."""

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, request: Message) -> None:
        self._waiting.append(request)
        self.wake()

    def first(self, wanted: Callable[[Message], bool]) -> Message | None:
        return next(filter(wanted, self._waiting), None)

    def pop(self, kind: str | None = None) -> Message | None:
        """The oldest request, unless there is none or it isn't of this `kind`."""
        is_due = self._waiting and not self.holders and kind in (None, self._waiting[0].kind)
        return self._waiting.popleft() if is_due else None

    def remove(self, unwanted: Callable[[Message], bool]) -> list[Message]:
        """Take requests out, for the caller to answer."""
        removed = [request for request in self._waiting if unwanted(request)]
        self._waiting = deque(request for request in self._waiting if not unwanted(request))
        return removed

    def wake(self) -> None:
        """End a `wait`, so that its caller looks at its state again."""
        self._changed.set()

    async def wait(self, seconds: float | None) -> bool:
        """Returns whether a request came, or `wake` was called, within the time."""
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        return self._changed.is_set()
