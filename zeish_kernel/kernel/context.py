"""A code context: the queue of cells for one kernel, and the clients' other requests. It knows no snapshot."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from zeish_guest.wire import COUNT, FORMS
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import Tasks, as_error, log
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel.cell import Cell, CellHooks, CellTimedOut, Interrupted, State
from zeish_kernel.kernel.cell_runner import GO_ON, CellRunner
from zeish_kernel.kernel.envs_gate import EnvsGate
from zeish_kernel.kernel.execution import Execution
from zeish_kernel.kernel.frontend import Frontend
from zeish_kernel.kernel.kernel import Kernel, KernelExited, KernelStopped
from zeish_kernel.kernel.kernel_slot import KernelSlot, KernelSource
from zeish_kernel.kernel.message import ASK_EXIT, ENVS, Message, execute_request, placeholder_info
from zeish_kernel.kernel.queue import RequestQueue
from zeish_kernel.kernel.widget_updates import is_update

IDLE_SECONDS = 0.7
"""Shorter than a person's pause between cells, and longer than a batch runner's."""
_LAST_OUTPUT_SECONDS = 1
"""How long a cell that timed out has to stop, since its kernel sends output in batches."""
_INFO_PATIENCE = 25
"""Frontends give up on a kernel that is silent for a minute, and a first start can take longer."""


class Context:
    """Requests may be submitted as soon as it is made, and run after `open`. Each gets one reply and one idle."""

    def __init__(
        self, source: KernelSource, hooks: CellHooks, notices: list[str], gate: EnvsGate | None = None
    ) -> None:
        """`notices` are sentences for the user, which the next cell shows. Cells with variables pass the `gate`."""
        self.frontend = Frontend()
        self.slot = KernelSlot(source, self._heard, self._wake, self._kernel_exited)
        self.closed: ZeishError | None = None
        """Why it runs nothing more."""
        self.explained = False
        """A cell has shown that."""
        self.current: Cell | None = None
        self.last_count = 0
        self.hooks = hooks
        self._notices = notices
        self._gate = gate
        self._queue = RequestQueue()
        self._lock = asyncio.Lock()
        self._control_turn = asyncio.Lock()
        self._question_turn = contextlib.AsyncExitStack()  # of the last request in turn that was no cell
        self._started, self._opened = (
            asyncio.Event(),
            asyncio.Event(),
        )  # the second is clear while it is dormant too
        self._wanted = asyncio.Event()  # something has needed the kernel
        self._awaiting_turn = 0
        # Each death that the clients haven't been told of, with that kernel's comms.
        self._exits: list[tuple[KernelExited, set[str]]] = []
        self._lost = ""  # what the next cell says of a death that no cell has shown
        self._withdrawn: Message | None = None  # it was interrupted just before its turn
        self._next_count = 0  # after a cell that the host has numbered
        self._own: dict[str, tuple[str, str] | None] = {}  # the requests of `run`
        self._tasks = Tasks()
        self._worker = self._tasks.spawn(self._work())

    @property
    def busy(self) -> bool:
        return bool(self.current or self._queue or self._lock.locked())

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def open(self) -> None:
        self._opened.set()
        self._started.set()

    async def started(self) -> None:
        """Wait for `open` or `close`."""
        await self._started.wait()

    def close(self, reason: ZeishError) -> None:
        """Answer every request with `reason` from now on."""
        if not self.closed:
            self.closed = reason
            self.slot.cancel_start(reason)
            self.open()
            self._wake()

    async def drained(self) -> None:
        """Wait, after `close`, until every request has had its answer."""
        await asyncio.wait([self._worker])

    async def finish(self) -> None:
        """End its tasks, and answer what they leave."""
        self.close(reason := self.closed or KernelStopped("The kernel has been shut down."))
        if self.current and self.current.on_interrupt:
            self.current.on_interrupt()
        await asyncio.wait([self._worker], timeout=5)
        await self._tasks.cancel()
        await self.slot.close()
        if cell := self.current:
            self.current, failure = None, (_name(reason), str(reason))
            reply = None if cell.answered else await self.frontend.failure(cell.request, *failure)
            await self.frontend.conclude("shell", cell.request, reply)
        while request := self._queue.pop():
            await self._refuse("shell", request, reason)

    def move_to(self, kernel: Kernel | None, reason: MachineError) -> None:
        """Go on with another machine's kernel, or with none yet. What the last was doing ends with `reason`."""
        self._lost, self._next_count = "", 0
        self.slot.attach(kernel, reason)

    def _wake(self) -> None:
        self._queue.wake()

    async def _ready(self) -> None:
        self._wanted.set()
        await self._opened.wait()
        if self.closed:
            raise self.closed

    @contextlib.contextmanager
    def dormant(self) -> Iterator[asyncio.Event]:
        """For one who has the turn. Whatever needs the kernel sets the event, and waits for the block's end."""
        between_cells = self._lost, self._next_count
        self._opened.clear()
        if not self._awaiting_turn:
            self._wanted.clear()
        try:
            yield self._wanted
        finally:
            self._lost, self._next_count = self._lost or between_cells[0], between_cells[1]
            self._opened.set()

    async def _acquire(self) -> None:
        await self._ready()
        self._awaiting_turn += 1
        try:
            await self._lock.acquire()
        finally:
            self._awaiting_turn -= 1
        if self.closed:
            self._lock.release()
            raise self.closed

    @contextlib.asynccontextmanager
    async def between_cells(self) -> AsyncIterator[None]:
        """Wait for the running cell, and hold the next one back."""
        await self._acquire()
        try:
            yield
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def holding_queue(self) -> Iterator[None]:
        """No request that waits, or comes meanwhile, is begun."""
        self._queue.holders += 1
        try:
            yield
        finally:
            self._queue.holders -= 1
            self._wake()

    async def abort_waiting(self) -> None:
        """End the cells that wait, as a failed one does. A request that waits for a busy kernel gives up its turn."""
        await self._question_turn.aclose()
        await self._abort(self._queue.remove(_is_cell))

    async def _abort(self, requests: list[Message]) -> None:
        for request in requests:
            await self.frontend.answer("shell", request, {"status": "aborted"})

    async def after_cell(self) -> None:
        """Wait until the host has done all its work for the running cell, even after `close`."""
        async with self._lock:
            pass

    def submit(self, channel: str, message: Message) -> None:
        """Take a client's message. Shutdown is the front's to handle."""
        if channel == "stdin":
            if kernel := self.slot.kernel:
                kernel.send(channel, message)
        elif message.kind == "interrupt_request":
            self.interrupt()
            self._tasks.spawn(self.frontend.answer(channel, message, {"status": "ok"}))
        elif channel == "control":
            self._tasks.spawn(self._control_request(message))
        elif (
            message.kind.endswith("_request")
            and not message.header.get("subshell_id")
            and not self._worker.done()
        ):
            self._queue.put(message)
        else:
            self.frontend.track(message)
            is_stale = self.frontend.widget_updates.dropping and is_update(message)
            self._tasks.spawn(self.frontend.drop(message) if is_stale else self._forward(channel, message))

    async def run(
        self,
        code: str,
        on_output: Callable[[Message], object] | None = None,
        envs: dict[str, str] | None = None,
        timeout: float | None = None,
        *,
        forms: Sequence[str] = (),
        around: tuple[str, str] | None = None,
        into: Execution | None = None,
    ) -> Execution:
        """Run a cell in its turn. A cancel or the timeout withdraws or interrupts it, and it may not end at once.

        `forms` are more media types for its results. `around` sets and unsets `envs` in a kernel that isn't ours.
        """
        request, execution = execute_request(code), into or Execution()
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if envs:
            request.metadata[ENVS] = {} if around else envs
        if forms:
            request.metadata[FORMS] = list(forms)

        async def gather(channel: str, message: Message) -> None:
            if message.parent_id == request.id and not done.done():
                try:
                    execution.add(message)
                    if on_output and channel == "iopub":
                        on_output(message)
                except Exception as error:
                    return done.set_exception(error)
                if message.is_idle:
                    done.set_result(None)

        if self.closed:
            raise self.closed
        self.frontend.listeners.append(gather)
        self._own[request.id] = around
        try:
            self.submit("shell", request)
            try:
                await asyncio.wait([done], timeout=timeout)
            finally:
                began = done.done() or self.give_up(request)
            if done.done():
                done.result()
                return execution
            if not began:
                raise CellTimedOut(f"The cell waited its whole {timeout:g} s for its turn, and never ran")
            await asyncio.wait([done], timeout=patience(_LAST_OUTPUT_SECONDS))
            raise CellTimedOut(
                f"The cell ran past its {timeout:g} s and was interrupted", execution=execution
            )
        finally:
            self.frontend.listeners.remove(gather)
            del self._own[request.id]
            if done.done() and done.exception():
                self.give_up(request)

    async def run_in_turn(self, cell: Cell) -> Message:
        """For one who has the turn, and holds the queue. A cancel leaves the cell running in its kernel."""
        outer, self.current = self.current, cell
        try:
            return await self._run_cell(cell)
        finally:
            await cell.let_magic_finish()
            if self.current is cell:
                self.current, self.last_count = outer, cell.count or self.last_count

    async def number(self, cell: Cell) -> None:
        """Begin a cell that no kernel gets. The kernel then leaves its number out."""
        if not cell.silent:
            cell.count, self._next_count = self.last_count + 1, self.last_count + 2
            began = {"code": cell.code, "execution_count": cell.count}
            await self._heard("iopub", Message.new("execute_input", began, cell.request))

    def give_up(self, request: Message) -> bool:
        """Withdraw a cell, or interrupt it. Returns whether it had begun."""
        if self._queue.remove(lambda other: other is request):
            return False
        if (cell := self.current) and cell.request is request:
            self.interrupt()
            return not cell.withdrawn
        return True

    def say(self, text: str) -> None:
        """Show a line in the running cell, or else with the next."""
        if (cell := self.current) and not cell.silent and not cell.repeats:
            cell.lines.spawn(self.frontend.note(text, cell.request))
        elif text not in self._notices:
            self._notices.append(text)

    async def show_notices(self, cell: Cell) -> None:
        lines, self._lost = [*filter(None, [self._lost]), *self._notices], ""
        self._notices.clear()
        for line in lines:
            await self.frontend.note(line, cell.request)

    def interrupt(self) -> None:
        if not (cell := self.current):
            self._withdrawn = self._queue.first(_is_cell)
        elif cell.state is State.PREPARING:
            cell.withdrawn = True
        elif not cell.in_kernel:
            cell.stops_queue = True
        if cell and cell.on_interrupt:
            cell.on_interrupt()
        elif not cell or cell.in_kernel:
            self._tasks.spawn(self._interrupt_kernel(cell, self.slot.kernel))

    async def _interrupt_kernel(self, cell: Cell | None, kernel: Kernel | None) -> None:
        if cell and cell.pending and not cell.silent:
            # Until then ipykernel ignores the signal, and under emulation that is long enough to notice.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(cell.pending.running.wait(), 3)
        if cell and cell is not self.current:
            return
        if cell and cell.on_interrupt:
            cell.on_interrupt()
        elif kernel:
            with contextlib.suppress(MachineError):  # a dead kernel has nothing to interrupt
                await kernel.interrupt()
        elif self._queue:  # they wait behind a request that waits for a kernel
            self.slot.cancel_start(Interrupted("Interrupted."))

    async def stop_kernel(self, reason: KernelStopped) -> None:
        """End the kernel and all that it started. The cells that were meant for it fail with `reason`."""
        waiting = self._queue.remove(lambda request: True)
        self.hooks.kernel_ended()
        self.frontend.forget_kernel()
        self._lost, self._next_count = "", 0
        if self.current and self.current.state is State.PREPARING and self.current.on_interrupt:
            self.current.on_interrupt()
        try:
            await self.slot.stop(reason)
        finally:
            self.last_count = 0
            for request in waiting:
                await self._refuse("shell", request, reason)

    def _kernel_exited(self, exited: KernelExited) -> None:
        log.warning("%s.", exited.cause)
        cell = self.current
        if not cell or cell.state is not State.RUNNING or cell.answered:
            self.note_lost_kernel(exited)
        self._next_count = 0
        self.hooks.kernel_ended()
        self._exits.append((exited, self.frontend.forget_kernel()))
        self._wake()

    def note_lost_kernel(self, exited: MachineError) -> None:
        self._lost = f"{exited.cause} before this cell, which runs in a new Python: the variables are gone."

    async def _heard(self, channel: str, message: Message) -> None:
        if message.kind == "status":  # each request's busy and idle are the host's
            return
        await self.frontend.emit(channel, message)
        if (cell := self.current) and message.parent_id == cell.request.id:
            cell.observe(message)
            if message.kind == "execute_input" and not cell.repeats:
                await self.show_notices(cell)

    async def _work(self) -> None:
        while self._queue or not self.closed:
            try:
                await self._next()
            except Exception as error:
                as_error(error)

    async def _next(self) -> None:
        if self._exits and not self.closed:
            self.last_count = 0
            await self.frontend.announce_restart(self._exits.pop(0)[1])
            self.slot.start_unasked()
        elif not (request := self._queue.pop()):
            if not await self._queue.wait(IDLE_SECONDS if self.hooks.has_idle_work else None):
                self._tasks.spawn(self.hooks.idle())
        elif request.kind == "execute_request":
            await self._execute(request)
        elif (
            reply := await self._forward("shell", request, in_turn=True)
        ) and request.kind == "kernel_info_request":
            # A client asks again each second while the machine starts, and takes late answers for its first cell's.
            while repeated := self._queue.pop(request.kind):
                await self.frontend.answer("shell", repeated, reply.content)

    async def _execute(self, request: Message) -> None:
        cell = self.current = Cell(request)
        cell.around, cell.withdrawn = self._own.get(request.id), request is self._withdrawn
        reply: Message | None
        await self.frontend.status("busy", request)
        try:
            async with contextlib.AsyncExitStack() as turn:
                await cell.interruptibly(turn.enter_async_context(self.between_cells()))
                if self._gate and ENVS in request.metadata:
                    await cell.interruptibly(turn.enter_async_context(self._gate.cell()))
                reply = await self._run_cell(cell)
        except Exception as failure:
            error = as_error(failure)
            if self.closed and isinstance(error, MachineError):
                error, self.explained = self.closed, True
            await cell.lines.wait()
            reply = await self.frontend.failure(
                request, _name(error), str(error), cell.count or self.last_count
            )
            if reply and cell.pending and cell.pending.asks_to_exit:
                reply.content["payload"] = [ASK_EXIT]  # a console quits on it
        await cell.lines.wait()
        if cell.state is not State.REPLACED:
            self.last_count = cell.count or self.last_count
        elif not cell.silent:
            await self.show_notices(cell)
        self.current, aborted = None, []
        failed = cell.stops_queue or (reply and reply.content.get("status") == "error")
        if failed and not cell.silent and not cell.overtaken and request.content.get("stop_on_error", True):
            aborted = self._queue.remove(_is_cell)
        await self.frontend.conclude("shell", request, None if cell.answered else reply)
        await self._abort(aborted)

    async def _run_cell(self, cell: Cell) -> Message:
        """A notebook's cell that a death overtakes fails, since its client drops all that precedes `restarting`."""
        resends = cell.request.id in self._own
        self.slot.notice_exit()
        if self._exits and not resends:
            raise self._exits[0][0].with_cure(GO_ON)
        if count := cell.repeats.count if cell.repeats else self._next_count:
            cell.request.metadata[COUNT] = count
        runner = CellRunner(self.slot, self.hooks, self.frontend, self.note_lost_kernel if resends else None)
        return await runner.run(cell)

    async def _control_request(self, request: Message) -> None:
        async with self._control_turn:  # as in ipykernel, one's idle comes before the next one's busy
            await self._forward("control", request)

    async def _forward(self, channel: str, request: Message, *, in_turn: bool = False) -> Message | None:
        """Pass on any request but a cell, and return the kernel's reply. Those out of turn still leave in order."""
        frontend = self.frontend
        if request.kind == "kernel_info_request" and not await self._has_kernel_in_time():
            await frontend.answer(channel, request, placeholder_info())
            return None
        try:
            await self._ready()
            async with contextlib.AsyncExitStack() as turn:
                if in_turn:
                    await turn.enter_async_context(self.between_cells())
                    self._question_turn = turn
                kernel = await self.slot.get(for_cell=False)
                pending = kernel.begin(channel, request, sent_as=frontend.for_guest(request))
                await frontend.status("busy", request)
                await pending.ended.wait()
        except Exception as error:
            await self._refuse(channel, request, as_error(error))
            return None
        reply = pending.reply and frontend.for_client(request, pending.reply)
        if not reply and not pending.idle:
            reply = await frontend.failure(request, "MachineError", str(self.closed or kernel.ended.result()))
        await frontend.conclude(channel, request, reply)
        return reply

    async def _has_kernel_in_time(self) -> bool:
        is_dormant = self._started.is_set() and not self._opened.is_set()
        since = time.monotonic() if is_dormant else self.slot.wanted_since
        with contextlib.suppress(TimeoutError, ZeishError):
            async with asyncio.timeout_at(since + patience(_INFO_PATIENCE)):
                await self._ready()
                await self.slot.get(for_cell=False)
        return bool(self.slot.kernel and not self.closed)

    async def _refuse(self, channel: str, request: Message, error: ZeishError) -> None:
        await self.frontend.status("busy", request)
        await self.frontend.conclude(
            channel, request, await self.frontend.failure(request, _name(error), str(error))
        )


def _is_cell(request: Message) -> bool:
    return request.kind == "execute_request"


def _name(error: ZeishError) -> str:
    return "KeyboardInterrupt" if isinstance(error, Interrupted) else type(error).__name__
