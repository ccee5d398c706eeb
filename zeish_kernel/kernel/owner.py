"""The one owner of a session's transitions: snapshots, moves, pauses, restarts and its end.

Each runs on a task of the session's, so neither the machine that it stops nor whoever asked can cut it short. It takes
the turn, prepares, commits with no await, and finishes. Only the first two can be interrupted, and they change nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from enum import Enum, auto
from typing import Any, TypeVar

from zeish_kernel.base.tasks import as_error, log, to_the_end
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.cell import Cell, Interrupted, State
from zeish_kernel.kernel.contexts import Contexts

T = TypeVar("T")
_GRACE_SECONDS = 2
_POLL_SECONDS = 0.05


class Phase(Enum):
    STARTING = auto()
    """Or it has failed to, and each cell says why."""
    RUNNING = auto()
    RESTARTING = auto()
    """It stays so if its processes don't end."""
    ENDED = auto()


class Turn(Enum):
    """How a transition gets the default context to itself. A running `Cell` may also lend it its own turn."""

    WAIT = auto()
    """After the running cell."""
    WAIT_FOR_ALL = auto()
    """After every context's running cell."""
    STOP = auto()
    """It interrupts the running cell, and those that wait don't run. If that cell goes on, it stands beside it."""
    HELD = auto()
    """The caller has it."""


class Transition:
    def __init__(self) -> None:
        self.interrupted: ZeishError | None = None
        self._work: asyncio.Future[Any] | None = None

    def interrupt(self, reason: ZeishError | None = None) -> None:
        if not self.interrupted:
            self.interrupted = reason or Interrupted("Interrupted.")
            if self._work:
                self._work.cancel()

    async def stoppable(self, work: Coroutine[Any, Any, T]) -> T:
        """A part that an interrupt cancels. Any other runs to its end."""
        task = asyncio.create_task(work)
        self._work = task
        if self.interrupted:
            task.cancel()
        await asyncio.wait([task])
        if task.cancelled() and self.interrupted:
            raise self.interrupted
        return task.result()


CarryOut = Callable[[Transition], Awaitable[T]]


class Owner:
    def __init__(self, contexts: Contexts) -> None:
        self.phase = Phase.STARTING
        self.ended: ZeishError | None = None
        """Why the session runs nothing more."""
        self._contexts = contexts
        self._context = contexts.default
        self._under_way: dict[asyncio.Task[Any], Transition] = {}
        self._refusal: ZeishError | None = None
        self._stopping = asyncio.Lock()
        self._aside: asyncio.Task[None] | None = None

    def end(self, reason: ZeishError) -> None:
        self.phase, self.ended = Phase.ENDED, reason
        self._interrupt_all(reason)
        self._contexts.close(reason)

    async def run(self, turn: Turn | Cell, carry_out: CarryOut[T]) -> T:
        """A cancel interrupts the transition, and takes effect once that has ended."""
        if refusal := self.ended or self._refusal:
            raise refusal
        task = self._begin(turn, carry_out)
        transition = self._under_way[task]
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            transition.interrupt()
            await to_the_end(asyncio.wait([task]))
            if not task.cancelled() and (error := task.exception()) and error is not transition.interrupted:
                log.warning("A transition has failed after its caller left. %s", as_error(error))
            raise

    async def aside(self, carry_out: CarryOut[None]) -> None:
        """For a caller that has the turn, and that a cancel must free at once. Whoever is next waits for the rest."""
        await self.caught_up()
        self._aside = self._begin(Turn.HELD, carry_out)
        await asyncio.shield(self._aside)

    async def caught_up(self) -> None:
        if self._aside and not self._aside.done():
            await asyncio.wait([self._aside])

    @contextlib.contextmanager
    def preempting(self, reason: ZeishError) -> Iterator[None]:
        """For a restart or the end: interrupt every transition, and begin no other, nor any cell. Then `wait`."""
        self._refusal = reason
        self._interrupt_all(reason)
        try:
            with self._context.holding_queue():
                yield
        finally:
            self._refusal = None

    async def wait(self) -> None:
        while self._under_way:
            await asyncio.wait(self._under_way)

    def _interrupt_all(self, reason: ZeishError) -> None:
        for transition in self._under_way.values():
            transition.interrupt(reason)

    def _begin(self, turn: Turn | Cell, carry_out: CarryOut[T]) -> asyncio.Task[T]:
        transition, stack = Transition(), contextlib.AsyncExitStack()
        if isinstance(turn, Cell):
            stack.callback(self._hand_back, turn, turn.on_interrupt, transition)
            turn.on_interrupt = transition.interrupt

        async def in_turn() -> T:
            async with stack:
                await transition.stoppable(self._take(turn, stack))
                return await carry_out(transition)

        self._under_way[task := asyncio.create_task(in_turn())] = transition
        task.add_done_callback(self._under_way.pop)
        return task

    def _hand_back(
        self, cell: Cell, on_interrupt: Callable[[], object] | None, transition: Transition
    ) -> None:
        """An interrupt that came too late for the transition still stops its cell, and those behind that."""
        cell.on_interrupt = on_interrupt
        if transition.interrupted:
            cell.stops_queue = True
            if cell.in_kernel:
                self._context.interrupt()

    async def _take(self, turn: Turn | Cell, stack: contextlib.AsyncExitStack) -> None:
        if turn is Turn.HELD:
            return
        if turn is Turn.WAIT_FOR_ALL:
            await stack.enter_async_context(self._contexts.all_between_cells())
        elif turn is Turn.WAIT or (turn is Turn.STOP and not await self._stop_cells(stack)):
            await stack.enter_async_context(self._context.between_cells())
        await self.caught_up()

    async def _stop_cells(self, stack: contextlib.AsyncExitStack) -> bool:
        """Returns whether a cell ignores its interrupt. It is then kept from ending, as its own magic would keep it."""
        context = self._context
        await stack.enter_async_context(self._stopping)
        stack.enter_context(context.holding_queue())
        await context.abort_waiting()
        if not (cell := context.current):
            return False
        cell.overtaken = True
        context.interrupt()
        deadline = asyncio.get_running_loop().time() + _GRACE_SECONDS
        while context.current is cell:
            if asyncio.get_running_loop().time() > deadline and cell.in_kernel and not cell.serving.locked():
                await stack.enter_async_context(cell.serving)
                cell.stopped_by = Interrupted("This cell was stopped, as the machine went to another state.")
                stack.callback(_release, cell)
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False


def _release(cell: Cell) -> None:
    if cell.state is not State.REPLACED:
        cell.stopped_by = None
