"""What a model can undo in one sandbox: a snapshot from before each of its last steps."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from zeish_kernel.api.exceptions import NotEnoughSpaceException, SandboxException, TimeoutException
from zeish_kernel.sdk.sandbox import AsyncSandbox

MAX_STEPS = 10


@dataclass
class _Step:
    what: str
    snapshot: str


class Steps:
    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._steps: list[_Step] = []
        self._changing = asyncio.Lock()
        self._cells = 0
        self._may_be_stuck = False
        self._unsaved = "no step is left since the start, or the last restore"
        """Why there is no step before the oldest."""

    async def _is_busy(self) -> bool:
        """A snapshot would wait for a running cell, and one that timed out may never end."""
        if self._may_be_stuck and not self._cells:
            with contextlib.suppress(TimeoutException):
                await self._box.run_code("", timeout=2)
                self._may_be_stuck = False
        return bool(self._cells) or self._may_be_stuck

    async def _save(self, what: str) -> None:
        if await self._is_busy():  # it counts as a part of that cell's step
            return
        try:
            self._steps.append(_Step(what, (await self._box.create_snapshot()).snapshot_id))
        except NotEnoughSpaceException as error:  # it must not stop the step, which then goes with the last
            self._unsaved = f"the state before a step couldn't be saved ({error.cause})"
        if len(self._steps) > MAX_STEPS:
            self._unsaved = f"only the last {MAX_STEPS} steps are kept"
            await AsyncSandbox.delete_snapshot(self._steps.pop(0).snapshot)

    @contextlib.asynccontextmanager
    async def taking(self, what: str, cell: bool) -> AsyncIterator[None]:
        async with self._changing:
            await self._save(what)
            self._cells += cell
        try:
            yield
        except (TimeoutException, asyncio.CancelledError):
            self._may_be_stuck |= cell
            raise
        finally:
            self._cells -= cell

    async def undo(self) -> str:
        async with self._changing:
            if not self._steps:
                raise SandboxException(f"There is nothing to undo: {self._unsaved}", "restore a snapshot")
            await self._box.restore(self._steps[-1].snapshot)
            step, self._may_be_stuck = self._steps.pop(), False
            await AsyncSandbox.delete_snapshot(step.snapshot)
            return step.what

    async def clear(self) -> None:
        while self._steps:
            await AsyncSandbox.delete_snapshot(self._steps.pop().snapshot)
