"""The main shell's queue.

Run All sends every cell at once. In the guest they would enter each snapshot, and a %restore would run them
again, so they wait here and go in one at a time. That makes `stop_on_error` the host's job too.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel import advice, history
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.session import Exchange, KernelExited

if TYPE_CHECKING:
    from zeish_kernel.kernel.kernel import Kernel

IDLE_SECONDS = 0.7
"""Shorter than a person's pause between cells, and longer than a batch runner's."""


class Interrupted(ZeishError):
    """The user interrupted work that the host was doing for a cell."""


class Cell:
    """An execute request that has left the queue."""

    def __init__(self, request: Message, before: str | None) -> None:
        self.request = request
        self.code = str(request.content.get("code", ""))
        self.silent = bool(request.content.get("silent"))
        self.is_step = not self.silent and history.counts(self.code)
        """It has yet to be entered in the undo history."""
        self.before = before
        self.count = 0
        self.exchange: Exchange | None = None
        self.on_interrupt: Callable[[], object] | None = None
        """Set while the host, not the guest, is at work for this cell."""
        self.last_act: Callable[[], Awaitable[None]] | None = None
        """What a magic has left for when the guest has ended the cell. The reply waits for it."""
        self.answered = False
        self.replaced_machine = False
        self.out_of_disk = False
        self.lines = Tasks()

    async def interruptibly(self, work: Coroutine[Any, Any, Any]) -> Any:
        task = asyncio.ensure_future(work)
        self.on_interrupt = task.cancel
        try:
            return await task
        except asyncio.CancelledError:
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            raise Interrupted("Interrupted.") from None
        finally:
            self.on_interrupt = None

    async def to_its_end(self, work: Awaitable[None]) -> None:
        """An interrupt lets the work finish, and then fails the cell, so that those behind it don't run."""
        interrupted = asyncio.Event()
        self.on_interrupt = interrupted.set
        try:
            await work
        finally:
            self.on_interrupt = None
        if interrupted.is_set():
            raise Interrupted("Interrupted.")


class Cells:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._frontend = kernel.frontend
        self._queue: deque[Message] = deque()
        self._arrived = asyncio.Event()
        self.current: Cell | None = None
        self.last_count = 0
        self.last_code = ""

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def put(self, request: Message) -> None:
        self._queue.append(request)
        self._arrived.set()

    def withdraw(self, request: Message) -> bool:
        """Take a request out of the queue unanswered, if it is still there."""
        waiting = [other for other in self._queue if other is not request]
        found = len(waiting) < len(self._queue)
        self._queue = deque(waiting)
        return found

    def say(self, text: str) -> None:
        """Show a line in the running cell, or else with the next."""
        if self.current and not self.current.silent:
            self.current.lines.spawn(self._frontend.say(text, self.current.request))
        else:
            self._kernel.runtime.notify(text)

    async def run(self) -> None:
        """Serve the queue until the kernel has ended and the queue is empty."""
        kernel = self._kernel
        while self._queue or not kernel.ended:
            if not self._queue:
                await self._rest()
            elif (request := self._queue.popleft()).kind != "execute_request":
                await self._forward(request)
            else:
                await self._execute(request)

    async def _forward(self, request: Message) -> None:
        reply = await self._kernel.forward("shell", request, in_turn=True)
        # A client asks again each second while the machine starts, and takes late answers for its first cell's.
        while reply and self._queue and self._queue[0].kind == request.kind == "kernel_info_request":
            await self._frontend.answer("shell", self._queue.popleft(), reply.content)

    def stir(self) -> None:
        self._arrived.set()

    async def _rest(self) -> None:
        self._arrived.clear()
        timeline = self._kernel.timeline
        try:
            async with asyncio.timeout(IDLE_SECONDS if timeline.wants_snapshot else None):
                await self._arrived.wait()
        except TimeoutError:
            async with self._kernel.lock:
                await timeline.autosnapshot()

    async def _execute(self, request: Message) -> None:
        kernel = self._kernel
        cell = self.current = Cell(request, None)
        await self._frontend.status("busy", request)
        try:
            await cell.interruptibly(kernel.acquire())
            try:
                reply = await self._run(cell)
            finally:
                kernel.timeline.cell_ended(cell)
                kernel.lock.release()
        except ZeishError as error:
            name = "KeyboardInterrupt" if isinstance(error, Interrupted) else type(error).__name__
            await cell.lines.wait()
            reply = await self._frontend.failure(request, name, str(error), cell.count or self.last_count)
            kernel.explained = kernel.explained or error is kernel.ended
        await cell.lines.wait()
        self.current = None
        failed = reply and reply.content.get("status") == "error"
        doomed = []
        if failed and not cell.silent and request.content.get("stop_on_error", True):
            doomed = [other for other in self._queue if other.kind == "execute_request"]
            self._queue = deque(other for other in self._queue if other.kind != "execute_request")
        await self._frontend.conclude("shell", request, None if cell.answered else reply)
        for other in doomed:
            await self._frontend.answer("shell", other, {"status": "aborted"})

    async def _run(self, cell: Cell) -> Message | None:
        kernel, request = self._kernel, cell.request
        session = kernel.session
        await cell.interruptibly(kernel.workspace.before_cell(session.machine, self.say))
        kernel.timeline.cell_began(cell)
        sent = replace(request, content={**request.content, "stop_on_error": False})
        cell.exchange = session.begin("shell", request, sent_as=sent)
        await cell.exchange.replied.wait()
        await self._answer_early(cell, cell.exchange)
        await cell.exchange.ended.wait()
        reply = cell.exchange.reply
        if not session.ended.done():
            async with session.serving:  # a hostile guest may end its cell while the host still serves it
                pass
        if cell.replaced_machine:
            return reply
        if session.ended.done():
            ended = session.ended.result()
            if isinstance(ended, KernelExited):
                with contextlib.suppress(ZeishError):
                    await cell.interruptibly(kernel.workspace.after_cell(session.machine, self.say))
            if reply and not cell.last_act:
                return reply
            raise ended
        if not reply:
            raise Interrupted("The cell was interrupted as it began or ended.")
        if cell.is_step:
            self.last_count, self.last_code = cell.count, cell.code
        try:
            files = kernel.workspace.after_cell(session.machine, self.say, no_files=cell.exchange.no_files)
            await cell.interruptibly(files)
            if text := await advice.for_cell(cell, reply, session.machine):
                self.say(text)
        except ZeishError as error:
            self.say(f"The cell's files are not all out yet. {error}")
        if cell.last_act and reply.content.get("status") == "ok":
            await cell.to_its_end(cell.last_act())
        if kernel.timeline.mode == "every":
            await kernel.timeline.autosnapshot()
        return reply

    async def _answer_early(self, cell: Cell, exchange: Exchange) -> None:
        """With nothing left to do for a cell, its reply goes ahead of its idle, as ipykernel's own does."""
        kernel, reply = self._kernel, exchange.reply
        if exchange.ended.is_set() or not reply or reply.content.get("status") != "ok":
            return
        if cell.last_act or kernel.timeline.mode == "every":
            return
        if exchange.no_files or not kernel.workspace.in_use:
            cell.answered = True
            await self._frontend.emit("shell", reply)

    async def saw(self, message: Message) -> None:
        """Follow the guest's output for the running cell, after it has been passed on."""
        cell = self.current
        if not cell or message.parent_id != cell.request.id:
            return
        if message.kind == "execute_input":
            count = message.content.get("execution_count")
            cell.count = count if isinstance(count, int) and 0 <= count < 1 << 31 else 0
            notices = self._kernel.runtime.notices
            while notices:
                await self._frontend.say(notices.pop(0), cell.request)
        elif message.kind == "stream":
            cell.out_of_disk |= advice.NO_SPACE in str(message.content.get("text"))

    async def interrupt(self) -> None:
        cell = self.current
        if cell and cell.exchange and not cell.silent and not cell.on_interrupt:
            # Until then ipykernel ignores the signal, and under emulation that is long enough to notice.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(cell.exchange.running.wait(), 3)
            if cell is not self.current:
                return
        if cell and cell.on_interrupt:
            cell.on_interrupt()
        elif self._kernel.running:
            await self._kernel.session.interrupt()
