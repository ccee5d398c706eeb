"""A fork's `Runner` whose clones are on the cluster."""

from __future__ import annotations

import asyncio
import os
import pickle
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from zeish_kernel.base import own_authority
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.race import first
from zeish_kernel.cluster import client, kept
from zeish_kernel.cluster.pipe import Pipe
from zeish_kernel.cluster.records import Closed, Interrupt, Job, Notice, Ready, Refused, Report
from zeish_kernel.errors import ZeishError
from zeish_kernel.fork.clone import OnOutput, Outcome, Task
from zeish_kernel.kernel.execution import Failure
from zeish_kernel.kernel.message import Message
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import transfer
from zeish_kernel.store.records import Node
from zeish_kernel.workspace import Workspace

_CLOSING_SECONDS = 15


@dataclass
class _Waiter:
    on_output: OnOutput
    last: asyncio.Future[Report | None]
    """None if the gateway has gone."""


class RayRunner:
    def __init__(
        self, runtime: Runtime, workspace: Workspace, node: Node, pipe: Pipe, say: Callable[[str], None]
    ) -> None:
        self.capacity = 1
        self.moved = 0
        """The bytes that were sent to nodes. It is known once the fork has closed."""
        self._runtime = runtime
        self._workspace = workspace
        self._node = node
        self._pipe = pipe
        self._say = say
        self._waiters: dict[int, _Waiter] = {}
        self._gone = self._interrupted = False
        self._collecting = asyncio.Semaphore(len(os.sched_getaffinity(0)))

    async def open(self) -> None:
        """Raises unless some node can run the snapshot."""
        runtime = self._runtime
        settings = runtime.settings.trait_values()
        authority = await asyncio.to_thread(runtime.authority)
        authority = authority if runtime.settings.secrets else own_authority.certificate(authority)
        await self._pipe.send(Job(self._node, settings, runtime.guest_env(), runtime.label, authority))
        answer = await self._pipe.receive()
        if not isinstance(answer, Ready):
            raise answer.error if isinstance(answer, Refused) else client.lost(runtime)
        self.capacity = answer.capacity

    async def listen(self) -> None:
        try:
            while record := await self._pipe.receive():
                if isinstance(record, Report):
                    await self._deliver(record)
                elif isinstance(record, Notice):
                    self._say(record.text)
                elif isinstance(record, Closed):
                    self.moved = record.moved
        finally:
            self._gone = True
            for waiter in self._waiters.values():
                if not waiter.last.done():
                    waiter.last.set_result(None)

    async def _deliver(self, report: Report) -> None:
        if not (waiter := self._waiters.get(report.index)):
            return
        try:
            for parts in report.messages:
                if not waiter.last.done():
                    await waiter.on_output(Message.from_parts(parts))
        except Exception as error:  # the watcher's, which `run` raises as it would for a local clone
            if not waiter.last.done():
                waiter.last.set_exception(error)
        if report.outcome and not waiter.last.done():
            waiter.last.set_result(report)

    async def run(self, task: Task, on_output: OnOutput, interrupted: asyncio.Event) -> Outcome:
        if interrupted.is_set():
            return Outcome.not_started()
        report = None if self._gone else await self._ask(task, on_output, interrupted)
        if not report or not report.outcome:
            return Outcome.failed("HostError", str(client.lost(self._runtime)))
        for text in report.notices:
            self._runtime.notify(f"On a Ray node: {text}")
        for name, *_, place in map(str.split, report.secret_uses):
            self._runtime.note_use([name], place)
        outcome: Outcome = pickle.loads(report.outcome)
        if remote := outcome.kept:
            outcome.kept = None
            try:
                await self._take_over(remote, report.host, task, outcome)
            except ZeishError as error:
                outcome.execution.error = outcome.execution.error or Failure(type(error).__name__, str(error))
        return outcome

    async def _ask(self, task: Task, on_output: OnOutput, interrupted: asyncio.Event) -> Report | None:
        last = asyncio.get_running_loop().create_future()
        waiter = self._waiters[task.index] = _Waiter(on_output, last)
        try:
            await self._pipe.send(task)
            if await first(asyncio.shield(last), interrupted.wait()) and not self._interrupted:
                self._interrupted = True
                await self._pipe.send(Interrupt())
            return await waiter.last
        finally:
            del self._waiters[task.index]

    async def _take_over(self, remote: Node, host: str, task: Task, outcome: Outcome) -> None:
        """Name the clone's snapshot here, and take the files that were asked for out of it."""
        store = self._runtime.store
        refs = [task.keep] if task.keep else []
        node = await store.acquire(transfer.note_away, store, remote, self._node, refs)
        async with store.releasing(node):
            outcome.kept = node if task.keep else None
            if task.collect:
                async with self._collecting:
                    await self._collect(await kept.bring_home(self._runtime, node, host), task)

    async def _collect(self, node: Node, task: Task) -> None:
        """The clone is loaded here, so that its files pass the same checks as a local clone's."""
        machine = await Machine.start(self._runtime, node, role="clone")
        try:
            # It isn't woken: it would then take what it has written for its original's.
            await machine.connect()
            await self._workspace.attach(machine, "clone")
            await self._workspace.collect(machine, list(task.collect), task.index, self._say)
        finally:
            await machine.stop()


@asynccontextmanager
async def on_ray(
    runtime: Runtime, workspace: Workspace, node: Node, interrupted: asyncio.Event, say: Callable[[str], None]
) -> AsyncIterator[RayRunner]:
    """Leaving ends the clones that still run."""
    pipe = await client.connect(runtime)
    try:
        runner = RayRunner(runtime, workspace, node, pipe, say)
        if await first(runner.open(), interrupted.wait()):
            yield runner
            return
        listening = asyncio.create_task(runner.listen())
        try:
            yield runner
        finally:
            pipe.finish()
            await first(listening, asyncio.sleep(patience(_CLOSING_SECONDS)))
    finally:
        pipe.close()
