"""One cell, from its turn in the queue to its reply."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.execution import Execution
from zeish_kernel.kernel.kernel import PendingRequest
from zeish_kernel.kernel.message import Message

T = TypeVar("T")
NO_SPACE = "No space left on device"


class Interrupted(ZeishError):
    """The user interrupted work that the host was doing for a cell."""


class CellTimedOut(ZeishError):
    """A program's cell didn't end in its time."""

    def __init__(self, cause: object = "", cure: str = "", *, execution: Execution | None = None) -> None:
        super().__init__(cause, cure)
        self.execution = execution
        """What it gave until then, or None if it never began."""


class State(Enum):
    """A cell passes through these in order, and may leave any of them for its reply."""

    PREPARING = auto()
    """It waits for the machine, its kernel and its files."""
    RUNNING = auto()
    """The kernel has it, and its magics may ask the host."""
    REPLACED = auto()
    """The machine has been replaced. If its own magic did that, it ends well."""
    FINISHING = auto()
    """The kernel has ended it. Its files come out, and its snapshot is taken."""


class Cell:
    def __init__(self, request: Message) -> None:
        self.request = request
        self.code = str(request.content.get("code", ""))
        self.silent = bool(request.content.get("silent"))
        self.state = State.PREPARING
        self.count = 0
        self.pending: PendingRequest | None = None
        self.on_interrupt: Callable[[], object] | None = None
        """Set while the host, not the guest, is at work for this cell."""
        self.deferred: Callable[[], Awaitable[None]] | None = None
        """What a magic has left for when the guest has ended the cell. The reply waits for it."""
        self.serving = asyncio.Lock()
        """Held while the host serves one of its magics."""
        self.answered = False
        """Its reply has gone ahead of its idle."""
        self.withdrawn = False
        """Its sender gave up before the kernel had it, so it must not run."""
        self.stopped_by: ZeishError | None = None
        """Its error, if someone else replaces its machine. The cells behind it are then theirs to stop."""
        self.around: tuple[str, str] | None = None
        """Silent code that runs before it and after it, within its turn."""
        self.out_of_disk = False
        self.lines = Tasks()
        """The host's own lines of output, on their way to the clients."""

    @property
    def id(self) -> str:
        """The frontend's id for it, if it sends one."""
        return str(self.request.metadata.get("cellId") or "")[:100]

    def observe(self, message: Message) -> None:
        """Follow the kernel's output for this cell."""
        if message.kind == "execute_input":
            count = message.content.get("execution_count")
            self.count = count if isinstance(count, int) and 0 <= count < 1 << 31 else 0
        elif message.kind == "stream":
            self.out_of_disk |= NO_SPACE in str(message.content.get("text"))

    def ok_reply(self) -> Message:
        content = {"status": "ok", "execution_count": self.count, "user_expressions": {}, "payload": []}
        return self.request.reply(content)

    async def interruptibly(self, work: Coroutine[Any, Any, T]) -> T:
        """An interrupt cancels the work, and fails the cell."""
        task, outer = asyncio.ensure_future(work), self.on_interrupt
        self.on_interrupt = task.cancel
        try:
            result = await task
        except asyncio.CancelledError:
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            raise Interrupted("Interrupted.") from None
        finally:
            self.on_interrupt = outer
        if self.withdrawn:  # too late to cancel the work
            raise Interrupted("Interrupted.")
        return result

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


class CellHooks(Protocol):
    """What a session does around a context's cells. The context holds its lock for each coroutine here."""

    async def instead(self, cell: Cell) -> bool:
        """The context has no kernel. Returns whether the host has carried the cell out by itself."""

    async def before(self, cell: Cell) -> None: ...

    def has_work_after(self, cell: Cell) -> bool:
        """Whether the reply that has come must wait for `after`."""

    async def after(self, cell: Cell, reply: Message | None) -> None:
        """The kernel has ended the cell, or has died in it and so gave no reply."""

    def ended(self, cell: Cell) -> None:
        """Called once for each cell that had its turn, however it went."""

    @property
    def has_idle_work(self) -> bool: ...

    async def idle(self) -> None:
        """No cell has come for a moment."""

    def kernel_ended(self) -> None:
        """The context's variables are gone."""
