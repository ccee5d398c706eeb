"""The cure for a cell that failed because of the machine's size."""

from __future__ import annotations

import shutil

from zeish_kernel.base.sizes import format_size
from zeish_kernel.kernel.cell import NO_SPACE, Cell
from zeish_kernel.kernel.message import Message
from zeish_kernel.machine.machine import Machine

_NEARLY_NOTHING = 16 << 20


def for_cell(cell: Cell, reply: Message, machine: Machine) -> str | None:
    hardware, home = machine.platform.hardware, machine.runtime.home.path
    name, text = str(reply.content.get("ename")), str(reply.content.get("evalue"))
    if name.endswith("MemoryError"):
        size = format_size(hardware.memory)
        return f"The machine has {size} of memory: raise the `memory` setting in zeish.toml, and restart the kernel."
    if not (cell.out_of_disk or NO_SPACE in text or "Input/output error" in text):
        return None
    if shutil.disk_usage(home).free < _NEARLY_NOTHING:
        machine.runtime.store.release_reserve()
        return f"The host's disk that holds {home} is full: free some space, for example with `zeish gc`."
    if "Input/output error" in text:
        return None
    return (
        f"The machine's disk holds {format_size(hardware.disk)}: delete files or %undo, "
        "or raise the `disk` setting in zeish.toml, restart the kernel and run `%vm reset`."
    )
