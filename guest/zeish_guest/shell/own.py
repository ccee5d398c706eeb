"""Tells the kernel's own threads and sockets from the user's, which keep a machine awake."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from typing import Any

_sockets: list[str] = []
_threads: list[threading.Thread] = []


def install(app: Any) -> None:
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            _sockets.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    _threads.append(app.iopub_thread.thread)


def listing() -> dict[str, Any]:
    """Of the threads, those that wake now and then for nothing, and the one that asks."""
    monitors = [thread for thread in threading.enumerate() if type(thread).__module__ == "tqdm._monitor"]
    return {
        "threads": [thread.native_id for thread in (threading.current_thread(), *_threads, *monitors)],
        "sockets": _sockets,
        "alarm": signal.getitimer(signal.ITIMER_REAL)[0] > 0,
    }
