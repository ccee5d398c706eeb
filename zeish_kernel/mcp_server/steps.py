"""What a model can undo in one sandbox: a snapshot from before each of its last steps."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from zeish_kernel.api.exceptions import NotEnoughSpaceException, SandboxException, TimeoutException
from zeish_kernel.mcp_server.record import Line, Step
from zeish_kernel.sdk.sandbox import AsyncSandbox

MAX_STEPS = 10
_CODE_KEPT = 1000


class Steps:
    def __init__(
        self, box: AsyncSandbox, line: Line, settle: Callable[..., Awaitable[None]], *, lasts: bool
    ) -> None:
        """`settle` stores the line, and then deletes the snapshots that it is given."""
        self.box = box
        self._line, self._settle, self._lasts = line, settle, lasts
        self._changing = asyncio.Lock()
        self._cells = 0
        self._may_be_stuck = False
        self._unsaved = "no step is left since the start, or the last restore"
        """Why there is no step before the oldest."""

    async def _is_busy(self) -> bool:
        """A snapshot would wait for a running cell, and one that timed out may never end."""
        if self._may_be_stuck and not self._cells:
            with contextlib.suppress(TimeoutException):
                await self.box.run_code("", timeout=2)
                self._may_be_stuck = False
        return bool(self._cells) or self._may_be_stuck

    async def _save(self, what: str) -> None:
        steps = self._line.steps
        if await self._is_busy():  # it counts as a part of that cell's step
            return
        try:
            steps.append(Step(what[:_CODE_KEPT], (await self.box.create_snapshot()).snapshot_id))
        except NotEnoughSpaceException as error:  # it must not stop the step, which then goes with the last
            self._unsaved = f"the state before a step couldn't be saved ({error.cause})"
        if oldest := [steps.pop(0).snapshot for _ in steps[MAX_STEPS:]]:
            self._unsaved = f"only the last {MAX_STEPS} steps are kept"
        await self._settle(*oldest)

    async def keep(self) -> str:
        """Save it for the session's next start, since a client may kill its server at any time. Returns why not."""
        async with self._changing:
            if not self._lasts:
                return ""
            if await self._is_busy():
                return "While a cell still runs, this state isn't kept for the session's next start."
            try:
                saved = await self.box.create_snapshot()
            except SandboxException as error:
                return f"This state isn't kept for the session's next start. {error}"
            last, self._line.latest = self._line.latest, saved.snapshot_id
            await self._settle(last)
            return ""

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
            if not (steps := self._line.steps):
                raise SandboxException(f"There is nothing to undo: {self._unsaved}", "restore a snapshot")
            await self.box.restore(steps[-1].snapshot)
            step, self._may_be_stuck = steps.pop(), False
            await self._settle(step.snapshot)
            return step.what

    async def restore(self, snapshot: str) -> None:
        await self.box.restore(snapshot)
        steps, self._line.steps, self._may_be_stuck = self._line.steps, [], False
        self._unsaved = "no step is left since the last restore"
        await self._settle(*(step.snapshot for step in steps))
