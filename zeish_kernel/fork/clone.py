"""One clone, from its start to its result."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from zeish_guest import wire
from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import GuestError, MachineError, ZeishError
from zeish_kernel.kernel import origins
from zeish_kernel.kernel.execution import Execution, Failure
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.kernel import Kernel
from zeish_kernel.kernel.message import Message, execute_request
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.workspace import Workspace

OnOutput = Callable[[Message], Awaitable[None]]
_INTERRUPT_GRACE = 3


@dataclass(frozen=True)
class Task:
    """One clone's share of a fork."""

    index: int
    code: str
    target: str = ""
    """What the item is assigned to, as Python source."""
    item: bytes | None = None
    """Pickled. With None, the snapshot holds the fork's items."""
    timeout: float | None = None
    wants_value: bool = True
    keep: Ref | None = None
    collect: tuple[str, ...] = ()
    cell: tuple[int, str] | None = None
    """For a notebook's fork: its cell's count, and a label for this clone."""


@dataclass
class Outcome:
    execution: Execution = field(default_factory=Execution)
    value: bytes = b""
    """Pickled by a guest, so never unpickled on a host. Empty for None."""
    seconds: float = 0.0
    kept: Node | None = None
    uncollected: list[str] = field(default_factory=list)
    """Files that it wrote in the workspace, if no `collect` was given."""
    stopped: bool = False
    """The fork's interrupt ended it, or came before it."""

    @property
    def ending(self) -> Literal["done", "failed", "stopped"]:
        return "stopped" if self.stopped else "failed" if self.execution.error else "done"

    @classmethod
    def failed(cls, name: str, text: str) -> Outcome:
        return cls(Execution(error=Failure(name, text)))

    @classmethod
    def not_started(cls) -> Outcome:
        error = Failure("KeyboardInterrupt", "The fork was interrupted before this clone started.")
        return cls(Execution(error=error), stopped=True)


class Clone:
    def __init__(self, runtime: Runtime, workspace: Workspace, task: Task, on_output: OnOutput) -> None:
        self._runtime = runtime
        self._workspace = workspace
        self._task = task
        self._on_output = on_output
        self._request = execute_request(task.code)
        self._may_have_written = False
        self.outcome = Outcome()

    async def run(self, node: Node, interrupted: asyncio.Event, starting: asyncio.Semaphore) -> Outcome:
        """Whatever goes wrong in the clone is in the outcome. No machine is left, even on a cancel."""
        task, execution = self._task, self.outcome.execution
        extra = {
            "clone": {"index": task.index, "target": task.target},
            "stream": None if task.target else task.index,
        }
        item = [] if task.item is None else [task.item]
        try:
            with contextlib.ExitStack() as turn:
                await starting.acquire()
                turn.callback(starting.release)
                if interrupted.is_set():
                    return Outcome.not_started()
                began = time.monotonic()
                guest = await origins.load(
                    self._runtime, self._workspace, node, "clone", extra, *item, role="clone"
                )
                # A short body ends sooner with the core to itself, and a long one mustn't hold the others up.
                turn.callback(
                    asyncio.get_running_loop().call_later(time.monotonic() - began, turn.close).cancel
                )
                try:
                    if await self._execute(guest, interrupted):
                        await self._harvest(guest)
                finally:
                    await guest.machine.stop()
        except ZeishError as error:
            name = error.kind if isinstance(error, GuestError) and error.kind else type(error).__name__
            execution.error = execution.error or Failure(name, str(error))
        return self.outcome

    async def _heard(self, channel: str, message: Message) -> None:
        if channel == "iopub":
            self.outcome.execution.add(message)
            await self._on_output(message)

    async def _execute(self, guest: Guest, interrupted: asyncio.Event) -> bool:
        """Returns whether the body ended, so that the clone can still be asked for things."""
        execution = self.outcome.execution
        if not (kernel := guest.kernel):
            raise MachineError("The snapshot has no running Python", "restore it, and fork from there")
        kernel.listener = self._heard
        began = time.monotonic()
        pending = kernel.begin("shell", self._request)
        waits = [asyncio.ensure_future(event.wait()) for event in (pending.ended, interrupted)]
        try:
            await asyncio.wait(waits, timeout=self._task.timeout, return_when=asyncio.FIRST_COMPLETED)
            self.outcome.seconds = time.monotonic() - began
            if not pending.ended.is_set():
                if interrupted.is_set():
                    self.outcome.stopped = True
                    execution.error = Failure("KeyboardInterrupt", "The fork was interrupted.")
                else:
                    execution.error = Failure(
                        "TimeoutError", f"The clone ran past its {self._task.timeout:g} s."
                    )
                await self._interrupt(guest, kernel, waits[0])
                return pending.reply is not None
        finally:
            for wait in waits:
                wait.cancel()
        if not pending.reply:
            cause = str(kernel.ended.result()) if kernel.ended.done() else "It gave no reply."
            execution.error = Failure("CloneDied", cause)
            return False
        execution.add(pending.reply)
        self._may_have_written = not pending.no_files
        return not kernel.ended.done()

    @staticmethod
    async def _interrupt(guest: Guest, kernel: Kernel, ended: asyncio.Future[Any]) -> None:
        """Let `finally` blocks run and output arrive, but not for long."""
        signal = guest.machine.tasks.spawn(kernel.interrupt())
        await asyncio.wait([ended], timeout=patience(_INTERRUPT_GRACE))
        signal.cancel()

    async def _harvest(self, guest: Guest) -> None:
        task, outcome, machine = self._task, self.outcome, guest.machine
        await self._workspace.finish_clone(machine)
        if task.wants_value and not outcome.execution.error:
            try:
                reply = await machine.call("kernel.ask", {"op": "value"}, limit=wire.MAX_MESSAGE, seconds=600)
                outcome.value = b"".join(reply.blobs[:1])
            except GuestError as error:
                cure = "end the body with plain data, or use --keep and restore the clone"
                outcome.execution.error = Failure(
                    "PicklingError", f"The value can't be pickled ({error}): {cure}."
                )
        if task.collect:
            await self._workspace.collect(machine, list(task.collect), task.index, self._runtime.notify)
        if task.keep:
            count, code = task.cell or (outcome.execution.count or 0, task.code.strip())
            outcome.kept = await machine.snapshot(
                lambda: guest.moment(count=count, code=code[:200]), [task.keep]
            )
        if task.cell and not task.collect and self._may_have_written:
            outcome.uncollected = await self._workspace.written(machine)
