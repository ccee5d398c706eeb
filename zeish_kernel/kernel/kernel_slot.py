"""The one kernel that a context has at a time: it starts when it is needed, and is replaced when it has ended."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import Tasks, as_error
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel.kernel import Kernel, KernelExited, KernelStopped, Listener
from zeish_kernel.kernel.message import Message

EXIT_SECONDS = 1.5
"""How long a kernel gets to run `atexit` and to close its files."""


class KernelSource(Protocol):
    """Starts and kills one context's kernels, in whichever machine the session has."""

    async def start(self) -> Kernel: ...

    async def kill(self) -> None: ...


class KernelSlot:
    def __init__(
        self,
        source: KernelSource,
        listener: Listener,
        on_change: Callable[[], None],
        on_exit: Callable[[KernelExited], None],
    ) -> None:
        """`on_exit` hears of a kernel that ends by itself."""
        self._source = source
        self._listener = listener
        self._on_change = on_change
        self._on_exit = on_exit
        self._tasks = Tasks()
        self._kernel: Kernel | None = None
        self._starting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[ZeishError | None] | None = None
        self._failure: ZeishError = KernelStopped("The kernel isn't running", "run a cell to start it")
        self._may_start_unasked = True
        self.wanted_since = time.monotonic()
        """When it was made, or last lost its kernel."""

    @property
    def kernel(self) -> Kernel | None:
        return self._kernel if self._kernel and not self._kernel.ended.done() else None

    def attach(self, kernel: Kernel | None, reason: MachineError) -> None:
        """Take a new machine's kernel, or none. What the last one was doing ends with `reason`."""
        self.cancel_start(reason)
        old, self._may_start_unasked = self._kernel, True
        self._hold(kernel)
        if old:
            old.abandon(reason)

    def _hold(self, kernel: Kernel | None) -> None:
        self._kernel = kernel
        if kernel:
            kernel.listener = self._listener
            kernel.ended.add_done_callback(lambda _: self.notice_exit())
        self._on_change()

    def notice_exit(self) -> None:
        """Call `on_exit` now, if that is due."""
        if (kernel := self._kernel) and kernel.ended.done():
            self._kernel, self.wanted_since = None, time.monotonic()
            if isinstance(ended := kernel.ended.result(), KernelExited):
                self._on_exit(ended)

    def start_unasked(self) -> None:
        """Have a kernel ready. This works once for each cell, so one that dies at every start makes no loop."""
        if self._may_start_unasked and not self.kernel and not self._starting:
            self._may_start_unasked = False
            self._starting = self._tasks.spawn(self._start())

    async def get(self, *, for_cell: bool) -> Kernel:
        """The running kernel. Raises why there is none."""
        self.notice_exit()
        self._may_start_unasked |= for_cell
        self.start_unasked()
        if starting := self._starting:
            await asyncio.wait([starting])
        if not self._kernel:
            raise self._failure
        return self._kernel

    def cell_began(self) -> None:
        self._may_start_unasked = True

    async def kill(self, exited: KernelExited) -> None:
        """End the kernel at once, as if it had ended by itself."""
        await self.stop(exited, 0)
        self._on_exit(exited)

    async def _start(self) -> None:
        try:
            if self._stopping:
                await asyncio.wait([self._stopping])
            self._hold(await self._source.start())
        except Exception as error:
            self._failure = as_error(error)
        finally:
            if self._starting is asyncio.current_task():
                self._starting = None

    def cancel_start(self, reason: ZeishError) -> None:
        if self._starting:
            self._starting.cancel()
            self._starting, self._failure = None, reason

    async def stop(self, reason: MachineError, seconds: float = EXIT_SECONDS) -> None:
        """End the kernel, gently for `seconds`, and then all that it started. A request under way gets `reason`."""
        self.cancel_start(reason)
        kernel, self._kernel, self._may_start_unasked = self._kernel, None, True
        self.wanted_since = time.monotonic()
        stopping = self._stopping = self._tasks.spawn(self._stop(kernel, reason, seconds, self._stopping))
        await asyncio.wait([stopping])
        # The slot may have been closed meanwhile, by whoever is ending the kernel now.
        if not stopping.cancelled() and (error := stopping.result()):
            raise error

    async def _stop(
        self,
        kernel: Kernel | None,
        reason: MachineError,
        seconds: float,
        earlier: asyncio.Task[object] | None,
    ) -> ZeishError | None:
        try:
            if earlier:
                await asyncio.wait([earlier])
            if kernel:
                await _let_exit(kernel, reason, seconds)
            await self._source.kill()
        except Exception as error:
            return as_error(error)
        return None

    async def close(self) -> None:
        await self._tasks.cancel()


async def _let_exit(kernel: Kernel, reason: MachineError, seconds: float) -> None:
    kernel.expect_end(reason)
    kernel.send("control", Message.new("shutdown_request", {"restart": False}))
    await asyncio.wait([kernel.ended], timeout=patience(seconds))
    kernel.abandon(reason)
