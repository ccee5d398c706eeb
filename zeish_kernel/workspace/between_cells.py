"""Decides when to take out what a thread, a widget's callback or a process writes while no cell runs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from zeish_kernel.base.tasks import log
from zeish_kernel.errors import ZeishError
from zeish_kernel.workspace.parties import Guest

_WATCH = "workspace.watch"
_WAKE_GRACE = 0.5
"""A machine that has just woken gives its first cell the CPU first."""
_REST = 1.0
"""Seconds for a writer to finish, which also bounds how often a guest can make the host work."""
_RESTS_PER_TRANSFER = 4
"""A large file that keeps changing takes no more than a fifth of the time."""


class BetweenCells:
    """The guest's call blocks until there is news, so an idle machine costs the host nothing."""

    def __init__(self, machine: Guest, take: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """`take` copies the machine's changes out, and calls `taken` once it has."""
        self._machine = machine
        self._take = take
        self._allowed = False
        self._taken = asyncio.Event()
        self._taken.set()
        self._taken_at = -_REST
        self._transfer: asyncio.Task[None] | None = None

    @property
    def due(self) -> bool:
        """The guest has said that it may have changes, or has had no time to since the last were taken."""
        return not self._taken.is_set() or time.monotonic() < self._taken_at + _REST

    def taken(self) -> None:
        self._taken_at = time.monotonic()
        self._taken.set()

    def allow(self, allowed: bool) -> None:
        """Forbidding it also ends a transfer that is under way, which leaves no half-written file."""
        self._allowed = allowed
        if not allowed and self._transfer and not self._transfer.cancelling():
            self._transfer.cancel()

    async def watch(self) -> None:
        """Runs for as long as the machine does. The machine must have its workspace by now."""
        await asyncio.sleep(_WAKE_GRACE)
        rest = _REST
        while True:
            try:
                await self._machine.call(_WATCH, limit=1 << 16, seconds=None)
            except ZeishError as error:
                return log.info("Files now come out only after cells: %s", error)
            self._taken.clear()
            while not self._taken.is_set():
                try:
                    await asyncio.wait_for(self._taken.wait(), rest)
                    rest = _REST
                except TimeoutError:
                    if self._allowed:
                        rest = max(_REST, _RESTS_PER_TRANSFER * await self._timed_transfer())

    async def _timed_transfer(self) -> float:
        began, transfer = time.monotonic(), self._machine.tasks.spawn(self._take())
        self._transfer = transfer
        await asyncio.wait([transfer])
        self._transfer = None
        return 0 if transfer.cancelled() else time.monotonic() - began
