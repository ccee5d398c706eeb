"""Makes a cell that prints faster than the link carries wait, as it would for a full pipe."""

from __future__ import annotations

import mmap
import threading
import time
from typing import Any

import zmq
from ipykernel.iostream import OutStream

from zeish_guest import local

_BATCH = 256 * 1024

with open(local.CONGESTED, "rb") as _file:
    _congested = mmap.mmap(_file.fileno(), 1, access=mmap.ACCESS_READ)


def _wait() -> None:
    while _congested[0]:
        time.sleep(0.01)


class ThrottledStream(OutStream):
    _unflushed = 0

    def write(self, string: str) -> int | None:  # type: ignore[override]
        written = super().write(string)
        self._unflushed += written or 0
        if self._unflushed > _BATCH and threading.current_thread() is not self.pub_thread.thread:
            self._unflushed = 0
            self.flush()  # type: ignore[no-untyped-call]
            _wait()
        return written


def install(app: Any) -> None:
    publisher = app.shell.display_pub
    publish = publisher.publish

    def publish_when_clear(*arguments: Any, **options: Any) -> None:
        _wait()
        publish(*arguments, **options)

    publisher.publish = publish_when_clear
    # By default a PUB socket drops what its reader is slow to take.
    app.iopub_thread.schedule(lambda: app.iopub_thread.socket.setsockopt(zmq.SNDHWM, 0))
