"""The variables that a request gives for its one cell.

The host also runs this file in kernels from before 0.1.0, so it imports nothing of ours.
"""

from __future__ import annotations

import os
import threading
from typing import Any

_before: dict[str, str | None] = {}
"""What the running cell's variables hide."""
_changing = threading.RLock()


def drop() -> None:
    """Take the running cell's variables away. Any thread may."""
    with _changing:
        for name, value in list(_before.items()):
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
            del _before[name]


class _Events:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._request = ""
        self._cell: object = None

    def pre_run_cell(self, cell: object) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        request = self._shell.kernel.get_parent("shell")
        request_id = request.get("header", {}).get("msg_id", "")
        if request_id == self._request:  # a magic such as %%capture runs a cell inside the cell
            return
        self._request, self._cell = request_id, cell
        with _changing:
            drop()  # an interrupt may have cut the last cell's short
            # ipykernel keeps the request after its cell, and so do the threads and tasks that the cell starts.
            envs = request.get("metadata", {}).pop("zeish_envs", {})
            _before.update({name: os.environ.get(name) for name in envs})
            os.environ.update(envs)

    def post_run_cell(self, result: Any) -> None:
        if _before and (result is None or result.info is self._cell):
            drop()


def install(shell: Any) -> None:
    events = _Events(shell)
    shell.events.register("pre_run_cell", events.pre_run_cell)
    shell.events.register("post_run_cell", events.post_run_cell)
