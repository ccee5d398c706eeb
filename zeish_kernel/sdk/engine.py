"""The thread on which all of a program's sandboxes live, and the two ways to wait for it.

The SDK's methods are coroutines that await nothing but this module. Under `finish` those waits block
instead, so the same coroutine is the synchronous method, and its callbacks run in the caller's thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar

from zeish_kernel.api.exceptions import SandboxException
from zeish_kernel.api.operations import Backend

T = TypeVar("T")
is_blocking: ContextVar[bool] = ContextVar("is_blocking", default=False)


class Engine:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pid = 0
        self._backends: dict[object, Backend] = {}

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop and self._pid != os.getpid():
            raise SandboxException(
                "Sandboxes can't be used after os.fork()", "use threads, or multiprocessing's `spawn` method"
            )
        with self._lock:
            if not self._loop:
                import concurrent.futures.thread  # noqa: F401

                self._pid, self._loop = os.getpid(), asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="zeish-sdk", daemon=True).start()
                # By the time of `atexit`, thread pools refuse the work that stopping a machine gives them.
                threading._register_atexit(self._close)  # type: ignore[attr-defined]
            return self._loop

    def backend(self, key: object, make: Callable[[], Backend]) -> Backend:
        with self._lock:
            if key not in self._backends:
                self._backends[key] = make()
            return self._backends[key]

    def _close(self) -> None:
        if self._pid == os.getpid():
            for backend in self._backends.values():
                finish(run(backend.close()))


engine = Engine()


async def run(work: Coroutine[Any, Any, T]) -> T:
    """Do work on the engine's thread. A cancel or a Ctrl-C cancels it there."""
    try:
        future = asyncio.run_coroutine_threadsafe(work, engine.loop)
    except SandboxException:
        work.close()
        raise
    try:
        return future.result() if is_blocking.get() else await asyncio.wrap_future(future)
    finally:
        future.cancel()


def finish(method: Coroutine[Any, Any, T]) -> T:
    """Run one of the SDK's coroutines to its end in this thread, even if an event loop is running in it."""
    token = is_blocking.set(True)
    try:
        method.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        is_blocking.reset(token)
    method.close()
    raise SandboxException("A callback of `Sandbox` awaited something", "use `AsyncSandbox` for that")


class Stream(Generic[T]):
    """A generator on the engine's thread, read from any other with `for` or `async for`."""

    def __init__(self, source: AsyncGenerator[T]) -> None:
        self._source = source
        self._turn = asyncio.Lock()
        self._ahead: list[T] = []
        self._ended = False

    async def _take(self) -> list[T]:
        async with self._turn:
            async for item in self._source:
                return [item]
            self._ended = True
            return []

    async def _close(self) -> None:
        async with self._turn:
            await self._source.aclose()

    async def begin(self) -> Self:
        """Wait for the first item, so that a refusal is raised here."""
        self._ahead = await run(self._take())
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if items := self._ahead or await run(self._take()):
            return items.pop()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        if not self._ended:
            await run(self._close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        with contextlib.suppress(StopAsyncIteration):
            return finish(self.__anext__())
        raise StopIteration

    def close(self) -> None:
        finish(self.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
