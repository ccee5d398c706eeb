"""One cell, from its turn in the queue to its reply."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
import zlib
from collections.abc import AsyncIterator, Callable, Coroutine
from datetime import datetime
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

from zeish_kernel.base.fields import field_of
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.base.text import encodable
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.execution import Execution
from zeish_kernel.kernel.kernel import PendingRequest
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.steps import Step

T = TypeVar("T")
NO_SPACE = "No space left on device"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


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
    """The kernel has it, and its magics may ask the host. Or it is one magic, which the host carries out."""
    REPLACED = auto()
    """The machine has been replaced. If its own magic did that, it ends well."""
    FINISHING = auto()
    """The kernel has ended it. Its files come out, and its snapshot is taken."""


class Cell:
    USES_MAGIC = "it uses one of this kernel's own magics"

    def __init__(self, request: Message) -> None:
        self.request = request
        self.code = str(request.content.get("code", ""))
        self.silent = bool(request.content.get("silent"))
        self.state = State.PREPARING
        self.count = 0
        self.pending: PendingRequest | None = None
        self.on_interrupt: Callable[[], object] | None = None
        """Set while the host, not the guest, is at work for this cell."""
        self.serving = asyncio.Lock()
        """Held while the host serves one of its magics."""
        self.answered = False
        """Its reply has gone ahead of its idle."""
        self.withdrawn = False
        """It was interrupted before the kernel had it, so it must not run."""
        self.stops_queue = False
        """It was interrupted too late to fail, but those behind it must not run."""
        self.stopped_by: ZeishError | None = None
        """Its error, once its machine has been replaced."""
        self.overtaken = False
        """Someone else's move is stopping it, and has stopped the cells that waited behind it."""
        self.around: tuple[str, str] | None = None
        """Silent code that runs before it and after it, within its turn."""
        self.step: Step | None = None
        self.repeats: Step | None = None
        """The step that a replay runs again with it."""
        self.doubt = ""
        """Why its result may not follow from its code and its files."""
        self.out_of_disk = False
        self.last_printed = ""
        self._printed = self._shown = 0
        self.lines = Tasks()
        """The host's own lines of output, on their way to the clients."""

    @property
    def id(self) -> str:
        """The frontend's id for it, if it sends one."""
        return str(self.request.metadata.get("cellId") or "")[:100]

    @property
    def asked(self) -> float:
        """When its client sent it, by that one's clock."""
        with contextlib.suppress(ValueError, OverflowError):
            return datetime.fromisoformat(str(self.request.header.get("date"))).timestamp()
        return time.time()

    @property
    def in_kernel(self) -> bool:
        return self.state is State.RUNNING and bool(self.pending and not self.pending.ended.is_set())

    @property
    def output(self) -> int:
        """A checksum of what it printed and showed. Warnings, progress bars and objects' addresses are left out."""
        return self._printed ^ self._shown

    def observe(self, message: Message) -> None:
        """Follow the kernel's output for this cell."""
        if message.kind == "execute_input":
            count = message.content.get("execution_count")
            self.count = count if isinstance(count, int) and 0 <= count < 1 << 31 else 0
        elif message.kind == "input_request":
            self.doubt = "it asked for input"
        elif message.kind == "stream":
            self.out_of_disk |= NO_SPACE in (text := str(message.content.get("text")))
            self.last_printed = (self.last_printed + text[-4000:])[-4000:]
            if message.content.get("name") == "stdout":
                self._printed = _checksum(text, self._printed)
        elif message.kind in ("display_data", "execute_result"):
            data = field_of(message.content, "data")
            self._shown = _checksum(f"{data.get('text/plain')}{data.get('image/png')}", self._shown)

    def ok_reply(self) -> Message:
        content = {"status": "ok", "execution_count": self.count, "user_expressions": {}, "payload": []}
        return self.request.reply(content)

    async def let_magic_finish(self) -> None:
        """A kernel may die, or a hostile one end its cell, while the host still serves a magic."""
        if self.serving.locked() and self.on_interrupt and self.state is not State.REPLACED:
            self.on_interrupt()
        async with self.serving:
            pass

    @contextlib.asynccontextmanager
    async def interrupting(self, stop: Callable[[], object]) -> AsyncIterator[None]:
        """In the block an interrupt calls `stop`. So does one that has come already."""
        outer, self.on_interrupt = self.on_interrupt, stop
        if self.withdrawn or (self.stops_queue and self.in_kernel):
            stop()
        try:
            yield
        finally:
            self.on_interrupt = outer

    async def interruptibly(self, work: Coroutine[Any, Any, T]) -> T:
        """An interrupt cancels the work, and fails the cell."""
        task = asyncio.ensure_future(work)
        try:
            async with self.interrupting(task.cancel):
                result = await task
        except asyncio.CancelledError:
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            raise Interrupted("Interrupted.") from None
        if self.withdrawn:  # too late to cancel the work
            raise Interrupted("Interrupted.")
        return result


def about_missing_files(output: str) -> str:
    """The parts that the workspace may have something to say about."""
    found = (output.rfind(words) for words in ("No such file", "ot a git repository"))
    return "".join(f"{output[max(0, at - 300) : at + 300]}\n" for at in found if at >= 0)


def _checksum(text: str, before: int) -> int:
    return zlib.crc32(encodable(_ADDRESS.sub("", text)).encode(), before)


class CellHooks(Protocol):
    """What a session does around a context's cells. The context holds its lock for each coroutine here."""

    async def instead(self, cell: Cell) -> bool:
        """Returns whether the host has carried the cell out by itself."""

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
        """No cell has come for a moment. This one takes the lock itself."""

    def kernel_ended(self) -> None:
        """The context's variables are gone."""
