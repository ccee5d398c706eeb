"""Gives the host a context's turn at once, even from a cell that won't stop."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from zeish_kernel.kernel.cell import Cell, Interrupted, State
from zeish_kernel.kernel.context import Context

_GRACE_SECONDS = 2
_POLL_SECONDS = 0.05


def _is_in_kernel(cell: Cell) -> bool:
    pending = cell.pending
    return cell.state is State.RUNNING and bool(pending and not pending.ended.is_set())


async def _hold(context: Context, cell: Cell, stack: contextlib.AsyncExitStack) -> bool:
    """Keep a cell that ignores its interrupt from ending, as its own magic would. Returns whether that was done."""
    deadline = asyncio.get_running_loop().time() + _GRACE_SECONDS
    while context.current is cell:
        if asyncio.get_running_loop().time() > deadline and _is_in_kernel(cell) and not cell.serving.locked():
            await stack.enter_async_context(cell.serving)
            cell.stopped_by = Interrupted("This cell was stopped, as the machine went to another state.")
            stack.callback(_release, cell)
            return True
        await asyncio.sleep(_POLL_SECONDS)
    return False


def _release(cell: Cell) -> None:
    if cell.state is not State.REPLACED:
        cell.stopped_by = None


@contextlib.asynccontextmanager
async def turn_now(context: Context, *, interrupt: bool) -> AsyncIterator[None]:
    """No cell begins meanwhile. With `interrupt`, those that wait don't run, and the running one is interrupted.

    If that goes on, the caller has the turn beside it, and may replace its machine.
    """
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(context.holding_queue())
        if interrupt:
            await context.abort_waiting()
        if cell := context.current if interrupt else None:
            context.give_up(cell.request)
        if not cell or not await _hold(context, cell, stack):
            await stack.enter_async_context(context.between_cells())
        yield
