"""Ends a build early, for a caller on another thread."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from zeish_kernel.errors import ImageError, ZeishError

_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


@contextmanager
def by(stop: threading.Event | None) -> Iterator[None]:
    """Within it, `check` and `watching` obey `stop`. What fails once that is set counts as stopped."""
    token = _stop.set(stop or _stop.get())
    try:
        check()
        yield
    except (ZeishError, OSError):
        check()
        raise
    finally:
        _stop.reset(token)


def check() -> None:
    if (stop := _stop.get()) and stop.is_set():
        raise ImageError("The build was stopped", "start it again")


@contextmanager
def watching(process: subprocess.Popen[Any]) -> Iterator[None]:
    """Kill `process` if the build is stopped meanwhile."""
    stop, over = _stop.get(), threading.Event()

    def watch() -> None:
        while stop and not over.wait(0.1):
            if stop.is_set():
                process.kill()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
