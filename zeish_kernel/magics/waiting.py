"""What a magic waits for before it saves the machine."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.session import Session


@contextlib.asynccontextmanager
async def others_without_envs(session: Session, cell: Cell) -> AsyncIterator[None]:
    """No other context runs a cell that has variables of its own. An interrupt ends the wait."""
    gate = session.contexts.envs_gate
    async with contextlib.AsyncExitStack() as stack:
        closing = stack.enter_async_context(gate.closed())
        await (cell.interruptibly(closing) if gate.busy else closing)
        yield
