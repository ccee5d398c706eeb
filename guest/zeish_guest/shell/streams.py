"""The kernel's output: a cell that prints faster than the link carries waits, as it would for a full pipe."""

from __future__ import annotations

import mmap
import os
import sys
import threading
import time
from typing import Any

import zmq
from ipykernel.iostream import OutStream

from zeish_guest import last_cell, local

_BATCH = 256 * 1024

_congested: mmap.mmap
_last_cell: last_cell.Writer | None = None
_ours: dict[str, Stream] = {}


def open_shared(folder: str) -> None:
    """Map the files that this kernel shares with sandboxd."""
    global _congested, _last_cell
    with open(f"{folder}/{local.CONGESTED}", "rb") as file:
        _congested = mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)
    _last_cell = last_cell.Writer(f"{folder}/{local.LAST_CELL}")
    os.register_at_fork(after_in_child=_stop_recording)


def _stop_recording() -> None:
    global _last_cell
    _last_cell = None


def cell_began(request: str) -> None:
    if _last_cell and _last_cell.request != request:
        _last_cell.begin(request)


def _wait() -> None:
    while _congested[0]:
        time.sleep(0.01)


class Stream(OutStream):
    _unflushed = 0

    def write(self, string: str) -> int | None:  # type: ignore[override]
        written = super().write(string)
        if _last_cell and self.parent_header.get("msg_id") == _last_cell.request:
            _last_cell.add(self.name, string)
        self._unflushed += written or 0
        if self._unflushed > _BATCH and threading.current_thread() is not self.pub_thread.thread:
            self._unflushed = 0
            self.flush()  # type: ignore[no-untyped-call]
            _wait()
        return written

    def close(self) -> None:
        """It stays open, since a closed one would fail every later cell that prints."""


def repair() -> None:
    """Put ours back in place of a stream of the user's that can't be flushed."""
    for name, ours in _ours.items():
        try:
            if (stream := getattr(sys, name)) is not ours and stream is not None:
                stream.flush()
        except Exception as error:
            setattr(sys, name, ours)
            _ours["stderr"].write(f"sys.{name} can't be used ({error}), so it leads to the notebook again.\n")


def install(app: Any) -> None:
    _ours.update({name: getattr(sys, name) for name in last_cell.STREAMS})
    publisher = app.shell.display_pub
    publish = publisher.publish

    def publish_when_clear(*arguments: Any, **options: Any) -> None:
        _wait()
        publish(*arguments, **options)

    publisher.publish = publish_when_clear
    # By default a PUB socket drops what its reader is slow to take.
    app.iopub_thread.schedule(lambda: app.iopub_thread.socket.setsockopt(zmq.SNDHWM, 0))
