"""What the kernel does around each cell: it notes which one runs, and sets that cell's own variables."""

from __future__ import annotations

import os
import threading
from typing import Any

from zeish_guest.shell import streams


class CellEvents:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cell: object = None
        self._before: dict[str, str | None] = {}

    def _request(self) -> dict[str, Any]:
        """The main shell's running `execute_request`, or nothing."""
        request: dict[str, Any] = self._shell.kernel.get_parent("shell")
        is_cell = request.get("header", {}).get("msg_type") == "execute_request"
        return request if is_cell and threading.current_thread() is threading.main_thread() else {}

    def pre_execute(self) -> None:
        if request := self._request():
            streams.cell_began(request["header"]["msg_id"])

    def pre_run_cell(self, cell: object) -> None:
        # A magic such as %%capture runs a cell inside the cell.
        if not self._before and (envs := self._request().get("metadata", {}).get("zeish_envs")):
            self._cell, self._before = cell, {name: os.environ.get(name) for name in envs}
            os.environ.update(envs)

    def post_run_cell(self, result: Any) -> None:
        while self._before and (result is None or result.info is self._cell):
            name, value = self._before.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def install(shell: Any) -> None:
    events = CellEvents(shell)
    for name in ("pre_execute", "pre_run_cell", "post_run_cell"):
        shell.events.register(name, getattr(events, name))
