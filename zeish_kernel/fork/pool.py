"""Runs a fork's tasks, as many at once as fit."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from zeish_kernel.base.sizes import available_memory, format_size
from zeish_kernel.fork.clone import Clone, OnOutput, Outcome, Task
from zeish_kernel.kernel.execution import Execution, Failure
from zeish_kernel.kernel.message import Message
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.allowance import Allowance
from zeish_kernel.store.records import Node
from zeish_kernel.workspace import Workspace

MAX_TASKS = 10_000
MAX_RETURNED = 1 << 30
"""What all of a fork's values and outputs may take on the host."""
_MESSAGES_RETURNED = 4
"""The same on a server, as a number of its largest messages."""


class Runner(Protocol):
    """Somewhere that clones of one snapshot run."""

    capacity: int

    async def run(self, task: Task, on_output: OnOutput, interrupted: asyncio.Event) -> Outcome: ...


class Watcher:
    """Hears of a fork's progress."""

    async def started(self, index: int) -> None:
        pass

    async def output(self, index: int, message: Message) -> None:
        pass

    async def finished(self, index: int, outcome: Outcome) -> None:
        pass


def clone_share(memory: int) -> int:
    """The host memory to count on for a clone. It shares all that it doesn't write, and few write much."""
    return max(256 << 20, memory // 8)


class LocalRunner:
    def __init__(self, runtime: Runtime, workspace: Workspace, node: Node) -> None:
        self._runtime = runtime
        self._workspace = workspace
        self._node = node
        self._share = clone_share(node.manifest.platform.hardware.memory)
        self.capacity = max(1, min(runtime.settings.max_clones, available_memory() // self._share))
        # Starting all at once would only make every one of them late.
        self._starting = asyncio.Semaphore(len(os.sched_getaffinity(0)))
        self._running = 0

    async def run(self, task: Task, on_output: OnOutput, interrupted: asyncio.Event) -> Outcome:
        while self._running and available_memory() < 2 * self._share and not interrupted.is_set():
            await asyncio.sleep(0.2)
        self._running += 1
        try:
            clone = Clone(self._runtime, self._workspace, task, on_output)
            return await clone.run(self._node, interrupted, self._starting)
        finally:
            self._running -= 1


async def run_all(
    allowance: Allowance,
    node: Node,
    runner: Runner,
    tasks: Sequence[Task],
    *,
    jobs: int | None = None,
    watcher: Watcher | None = None,
    interrupted: asyncio.Event | None = None,
) -> list[Outcome]:
    """An outcome for each task, in order. Setting `interrupted` ends them early; a cancel kills them."""
    watch, stop = watcher or Watcher(), interrupted or asyncio.Event()
    outcomes: dict[int, Outcome] = {}
    queue, returned = iter(tasks), 0
    most_returned = int(min(MAX_RETURNED, _MESSAGES_RETURNED * allowance.largest_message))

    async def work() -> None:
        nonlocal returned
        for task in queue:
            await watch.started(task.index)
            outcome = await runner.run(task, partial(watch.output, task.index), stop)
            size = len(outcome.value) + outcome.execution.size
            if returned + size > most_returned:
                cure = "return less, or write files and use --collect"
                text = f"This fork's results have passed {format_size(most_returned)}: {cure}."
                outcome = Outcome(
                    Execution(error=Failure("TooLarge", text)), b"", outcome.seconds, outcome.kept
                )
            else:
                returned += size
            outcomes[task.index] = outcome
            await watch.finished(task.index, outcome)

    wanted = min(len(tasks), runner.capacity, jobs or runner.capacity)
    try:
        with allowance.room_for_some(wanted, node.manifest.platform.hardware.memory) as at_once:
            async with asyncio.TaskGroup() as group:
                for _ in range(at_once):
                    group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [outcomes[task.index] for task in tasks]
