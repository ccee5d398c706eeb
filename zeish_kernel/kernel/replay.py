"""Runs earlier cells again, to reach a state that has no snapshot."""

from __future__ import annotations

from collections.abc import Sequence

from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.context import Context
from zeish_kernel.kernel.execution import Failure
from zeish_kernel.kernel.message import execute_request
from zeish_kernel.kernel.owner import Transition
from zeish_kernel.kernel.steps import Step


class ReplayFailed(ZeishError):
    """A cell that ran again ended otherwise than the first time."""


async def run(context: Context, steps: Sequence[Step], transition: Transition) -> list[Step]:
    """Returns each cell's new step. No client shows their output, since none sent them."""
    made = []
    with context.holding_queue():
        for step in steps:
            request = execute_request(step.code)
            request.metadata["cellId"] = step.cell
            cell = Cell(request)
            cell.repeats, cell.on_interrupt = step, transition.interrupt
            reply = await context.run_in_turn(cell)
            if not cell.step or cell.step.outcome not in ("ok", step.outcome):
                failure = Failure.of(reply.content)
                raise ReplayFailed(f"[{step.count}] raised {failure.name}: {failure.value[:200]}")
            made.append(cell.step)
    return made
