"""Runs earlier cells again, to reach a state that has no snapshot."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any

from zeish_kernel.kernel.context import Context
from zeish_kernel.kernel.execution import Failure
from zeish_kernel.kernel.message import Message, execute_request, silent_request
from zeish_kernel.kernel.steps import REPEATS, Step

_SHELL = "__import__('IPython').get_ipython()"


def _requests(step: Step) -> list[Message]:
    """The cell keeps its number, although the cells that were no steps aren't run."""
    numbering = silent_request(f"{_SHELL}.execution_count = max({_SHELL}.execution_count, {step.count})")
    cell = execute_request(step.code)
    cell.metadata |= {"cellId": step.cell, REPEATS: step.repeats or step.id}
    return [numbering, cell]


def start(context: Context, steps: Sequence[Step]) -> Coroutine[Any, Any, str | None]:
    """Queue the cells ahead of all others. What this returns waits for them, and says why if they stopped short.

    No frontend shows their outputs, since none sent them.
    """
    requests = [_requests(step) for step in steps]
    by_id = {cell.id: step for step, (_, cell) in zip(steps, requests, strict=True)}
    ended: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    async def listen(channel: str, message: Message) -> None:
        if message.kind != "execute_reply" or message.parent_id not in by_id or ended.done():
            return
        step, status = by_id[message.parent_id], message.content.get("status")
        failure = Failure.of(message.content)
        if status == "aborted":
            ended.set_result(f"it was stopped before [{step.count}]")
        elif status != "ok" and (step.outcome == "ok" or failure.name == "KeyboardInterrupt"):
            ended.set_result(f"[{step.count}] raised {failure.name} ({failure.value[:200]})")
            await context.abort_waiting()
        elif step is steps[-1]:
            ended.set_result(None)

    async def wait() -> str | None:
        try:
            return await ended
        finally:
            context.frontend.listeners.remove(listen)

    context.frontend.listeners.append(listen)
    context.submit_first([request for pair in requests for request in pair])
    return wait()
