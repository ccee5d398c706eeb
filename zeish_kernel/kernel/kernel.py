"""A Jupyter kernel whose machine can be saved, replaced and cloned under its clients' feet."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import Tasks, log
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel import handover, origins
from zeish_kernel.kernel.cells import Cells
from zeish_kernel.kernel.execution import Execution
from zeish_kernel.kernel.frontend import Frontend
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.message import Message, execute_request, placeholder_info
from zeish_kernel.kernel.session import KernelExited, Session
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.link import Reply
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names, scopes
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.workspace import Workspace

_INFO_PATIENCE = 25
"""Frontends give up on a kernel that is silent for a minute, and a first start can take longer."""


class Kernel:
    """Call `start` once and `shutdown` once. Requests may be submitted as soon as it is made."""

    session: Session
    """The current machine's, once started."""
    workspace: Workspace

    def __init__(self, runtime: Runtime, *, key: str = "", scope: str = "") -> None:
        """A kernel with the `key` of one that was restarted takes over its disk and its undo history."""
        self.runtime = runtime
        self.key = key
        self.scope = scope or runtime.settings.snapshot_scope
        self.frontend = Frontend()
        self.cells = Cells(self)
        self.timeline = Timeline(self)
        self.lock = asyncio.Lock()
        """Held for each request of the main shell, and by whoever saves or replaces the machine."""
        self.ended: ZeishError | None = None
        self.explained = False
        """A cell has shown why the kernel ended."""
        self.finished: asyncio.Future[ZeishError] = asyncio.get_running_loop().create_future()
        """Set when the kernel has died, and every request has had its answer."""
        self._started = asyncio.Event()
        self._control_turn = asyncio.Lock()
        self._start_failure: ZeishError | None = None
        self._born = time.monotonic()
        self._tasks = Tasks(self._task_failed)
        self._worker = self._tasks.spawn(self.cells.run())
        self._closing: asyncio.Task[None] | None = None

    @property
    def running(self) -> bool:
        return self._started.is_set() and not self._start_failure and not self.ended

    async def start(self, origin: Node | None = None) -> None:
        """Start from the settings, or as a clone of a pinned node. After a failure each cell shows it."""
        try:
            self.workspace = Workspace(self.runtime)
            store = self.runtime.store
            self.scope = self.scope or scopes.of_path(store, self.runtime.notebook or self.runtime.folder)
            self.adopt(await self._first_session(origin))
        except ZeishError as error:
            self._start_failure = error
            raise
        except BaseException as error:
            self._start_failure = MachineError(f"The kernel didn't start ({error!r})", "run `zeish doctor`")
            raise
        finally:
            self._started.set()
            self.cells.stir()

    async def _first_session(self, origin: Node | None) -> Session:
        runtime, store = self.runtime, self.runtime.store
        disk, note = await asyncio.to_thread(handover.receive, store, self.key)
        if note:
            self.timeline.history = History.loads(note.history)
            if note.last_words:
                runtime.notify(f"This kernel has been restarted. {note.last_words}")
        if disk and (session := await self._boot_on(disk, note)):
            self.timeline.arm()
            return session
        if origin or runtime.settings.snapshot:
            node = store.pin(origin.id if origin else runtime.settings.snapshot)
        else:
            node = await origins.template(runtime)
        try:
            reason = "clone" if origin else "new"
            session, _ = await origins.load(runtime, self.workspace, node, reason, heir=self.key)
        finally:
            store.unpin(node)
        self.timeline.history.current = node.id
        return session

    async def _boot_on(self, disk: Node, note: handover.Note | None) -> Session | None:
        runtime, store = self.runtime, self.runtime.store
        try:
            cause = "The `image` setting has changed."
            if not note or note.image == runtime.settings.image:
                try:
                    return await origins.boot(runtime, self.workspace, disk, heir=self.key)
                except MachineError as error:
                    cause = f"The old disk didn't boot ({str(error).partition(': restart')[0]})."
            names.add(store, Ref(self.scope, "auto"), disk.id)
            names.drop(store, handover.disk_ref(self.key))
            cure = f"`zeish snapshots files {disk.id[:8]} FOLDER` gives the old disk's files"
            runtime.notify(f"{cause} This is a fresh machine: {cure}.")
            return None
        finally:
            store.unpin(disk)

    def listen(self, session: Session) -> None:
        session.listener = self._heard

    def adopt(self, session: Session) -> None:
        self.session = session
        self.listen(session)
        session.handler = self._asked
        session.ended.add_done_callback(
            lambda ended: self._end(ended.result()) if session is self.session else None
        )

    async def _heard(self, channel: str, message: Message) -> None:
        if message.kind != "status":  # each request's busy and idle are the host's
            await self.frontend.emit(channel, message)
            await self.cells.saw(message)

    async def _asked(self, request: Reply) -> Reply | None:
        from zeish_kernel.magics import handlers

        return await handlers.serve(self, request)

    def submit(self, channel: str, message: Message) -> None:
        """Take a client's message. Shutdown is the front's to handle, by calling `shutdown`."""
        if channel == "stdin":
            if self.running:
                self.session.send(channel, message)
        elif message.kind == "interrupt_request":
            self._tasks.spawn(self._interrupt_request(channel, message))
        elif (
            channel == "shell" and message.kind.endswith("_request") and not message.header.get("subshell_id")
        ):
            self.cells.put(message)
        elif channel == "control":
            self._tasks.spawn(self._control_request(message))
        else:
            self.frontend.track(message)
            self._tasks.spawn(self.forward(channel, message))

    async def _control_request(self, request: Message) -> None:
        async with self._control_turn:  # as in ipykernel, one's idle comes before the next one's busy
            await self.forward("control", request)

    async def _interrupt_request(self, channel: str, request: Message) -> None:
        self.interrupt()
        await self.frontend.answer(channel, request, {"status": "ok"})

    def interrupt(self) -> None:
        async def deliver() -> None:
            with contextlib.suppress(MachineError):  # a dead kernel has nothing to interrupt
                await self.cells.interrupt()

        self._tasks.spawn(deliver())

    async def _ready(self) -> None:
        await self._started.wait()
        if failure := self._start_failure or self.ended:
            raise failure

    async def acquire(self) -> None:
        """Take `lock`, once there is a machine. Raises if there won't be one."""
        await self._ready()
        await self.lock.acquire()
        if self.ended:
            self.lock.release()
            raise self.ended

    async def forward(self, channel: str, request: Message, *, in_turn: bool = False) -> Message | None:
        """Pass on any request but a cell. Those that don't wait their turn still leave in order.

        Returns the reply that the client got, if the request reached a machine.
        """
        frontend = self.frontend
        if request.kind == "kernel_info_request":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._born + patience(_INFO_PATIENCE)):
                    await self._started.wait()
            if not self.running:
                await frontend.answer(channel, request, placeholder_info())
                return None
        try:
            await (self.acquire() if in_turn else self._ready())
        except ZeishError as error:
            await frontend.status("busy", request)
            reply = await frontend.failure(request, type(error).__name__, str(error))
            await frontend.conclude(channel, request, reply)
            return None
        try:
            exchange = self.session.begin(channel, request, sent_as=frontend.for_guest(request))
            await frontend.status("busy", request)
            await exchange.ended.wait()
        finally:
            if in_turn:
                self.lock.release()
        reply = exchange.reply and frontend.for_client(request, exchange.reply)
        if not reply and not exchange.idle:
            cause = str(self.ended or "The machine was restored while this ran: send it again.")
            reply = await frontend.failure(request, "MachineError", cause)
        await frontend.conclude(channel, request, reply)
        return reply

    async def run(self, code: str, on_output: Callable[[Message], object] | None = None) -> Execution:
        """Run a cell in its turn. A cancel withdraws or interrupts it, and doesn't wait for its end."""
        request, execution, done = execute_request(code), Execution(), asyncio.Event()

        async def gather(channel: str, message: Message) -> None:
            if message.parent_id == request.id:
                execution.add(message)
                if on_output and channel == "iopub":
                    on_output(message)
                if message.is_idle:
                    done.set()

        if self.ended:
            raise self.ended
        self.frontend.listeners.append(gather)
        try:
            self.submit("shell", request)
            await done.wait()
            return execution
        except asyncio.CancelledError:
            if not self.cells.withdraw(request) and not done.is_set():
                self.interrupt()
            raise
        finally:
            self.frontend.listeners.remove(gather)

    def _task_failed(self, error: BaseException) -> None:
        log.error("The kernel failed", exc_info=error)
        self._end(MachineError(f"The kernel hit an internal error ({error!r})", "restart it"))

    def _end(self, error: ZeishError) -> None:
        if not self.ended:
            self.ended = error
            self.cells.stir()
            self._worker.add_done_callback(lambda _: self.finished.set_result(error))

    async def shutdown(self, *, restart: bool = False) -> None:
        """End the machine. With `restart`, its disk is kept for the next kernel of the same key."""
        self._closing = self._closing or asyncio.create_task(self._shutdown(restart and bool(self.key)))
        await asyncio.shield(self._closing)

    async def _shutdown(self, restart: bool) -> None:
        store, died = self.runtime.store, self.ended
        self._started.set()
        self._end(MachineError("The kernel has been shut down."))
        try:
            if hasattr(self, "session"):
                with contextlib.suppress(ZeishError, TimeoutError):
                    await self._let_python_finish(restart)
                await self.session.machine.stop(handover.disk_ref(self.key) if restart else None)
        except ZeishError as error:
            died = MachineError(f"Its disk couldn't be kept. {error}")
        finally:
            await asyncio.wait([self._worker], timeout=5)
            await self._tasks.cancel()
            if hasattr(self, "workspace"):
                await self.workspace.close()
            await self.timeline.close()
        if not restart:
            if self.key:
                handover.forget(store, self.key)
        elif hasattr(self, "session"):
            history = self.timeline.history
            if history.current:
                history.step(history.current)
                history.current = None
            expected = self.explained or (isinstance(died, KernelExited) and died.clean)
            last_words = str(died) if died and not expected else ""
            handover.leave(
                store, self.key, handover.Note(history.dumps(), self.runtime.settings.image, last_words)
            )

    async def _let_python_finish(self, restart: bool) -> None:
        """Give `atexit` and open files their chance, if anything that they write would be kept."""
        session = self.session
        if not restart and self.runtime.settings.workspace == "none":
            return
        if not session.ended.done():
            session.send("control", Message.new("shutdown_request", {"restart": restart}))
            await asyncio.wait([session.ended], timeout=patience(1.5))
        async with asyncio.timeout(patience(20)):
            if restart:
                await session.machine.call("sync")
            await self.workspace.after_cell(session.machine, log.warning)
