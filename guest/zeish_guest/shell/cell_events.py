"""What the kernel does around each cell: it notes which one runs, and sets that cell's own variables."""

from __future__ import annotations

import threading
from typing import Any

from zeish_guest.shell import cell_envs, streams


def install(shell: Any) -> None:
    def note_cell() -> None:
        header = shell.kernel.get_parent("shell").get("header", {})
        is_cell = header.get("msg_type") == "execute_request"
        if is_cell and threading.current_thread() is threading.main_thread():
            streams.cell_began(header["msg_id"])

    shell.events.register("pre_execute", note_cell)
    cell_envs.install(shell)
