"""Background tasks that have an owner."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from zeish_kernel.errors import HostError, InternalError, ZeishError

T = TypeVar("T")
log = logging.getLogger("zeish")
_HOST_LIMITS = {
    errno.EMFILE: "raise the limit on open files (`ulimit -n`), or run fewer machines in one process",
    errno.ENFILE: "raise the sysctl fs.file-max",
    errno.ENOMEM: "free some of its memory",
    errno.ENOSPC: "free some space on its disk",
}


def as_error(failure: BaseException) -> ZeishError:
    """Any exception as one that can be shown. One that we didn't raise on purpose is logged with its traceback."""
    if isinstance(failure, ZeishError):
        return failure
    if isinstance(failure, OSError) and (cure := _HOST_LIMITS.get(failure.errno or 0)):
        return HostError(f"The host refused a request ({failure.strerror})", cure)
    log.error("An internal error", exc_info=failure)
    return InternalError(f"zeish-kernel hit an internal error ({failure!r:.300})", "report it, with the log")


class Tasks:
    """Tasks that end with their owner. An error that nobody awaited goes to `on_error`, or to the log."""

    def __init__(self, on_error: Callable[[BaseException], None] | None = None) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._on_error = on_error

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._done)
        return task

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            if self._on_error:
                self._on_error(error)
            else:
                log.error("A background task failed", exc_info=error)

    async def wait(self) -> None:
        while others := self._running - {asyncio.current_task()}:
            await asyncio.wait(others)

    async def cancel(self) -> None:
        for task in self._running - {asyncio.current_task()}:
            task.cancel()
        await self.wait()


async def to_the_end(work: Awaitable[T]) -> T:
    """Await work that must not be left half done. A cancel takes effect once it has ended."""
    task = asyncio.ensure_future(work)
    cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        if not task.cancelled() and task.exception():
            log.info("Cancelled work failed: %s", task.exception())
        raise asyncio.CancelledError
    return task.result()
