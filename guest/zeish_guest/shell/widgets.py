"""Brings a frontend's widgets back in step with a kernel that has been rewound."""

from __future__ import annotations

import json
import re
import sys
from typing import Any

_REFERENCE = re.compile(r'"IPY_MODEL_([^"]+)"')


def resync(kernel: Any, known: list[str]) -> list[str]:
    """Send each widget's state, opening it again unless its comm is `known`. Returns the live comms."""
    if module := sys.modules.get("ipywidgets.widgets.widget"):
        waiting = {name: one for name, one in list(getattr(module, "_instances", {}).items()) if one.comm}
        shown = [waiting.pop(name) for name in known if name in waiting]
        while waiting:
            _open(module, next(iter(waiting)), waiting)
        for widget in shown:
            widget.send_state()
    return list(kernel.comm_manager.comms)


def _open(module: Any, comm: str, waiting: dict[str, Any]) -> None:
    """A frontend can't make a widget before those that it refers to."""
    widget = waiting.pop(comm)
    state, paths, buffers = module._remove_buffers(widget.get_state())
    for other in _REFERENCE.findall(json.dumps(state, default=str, skipkeys=True)):
        if other in waiting:
            _open(module, other, waiting)
    widget.comm.publish_msg(
        "comm_open",
        data={"state": state, "buffer_paths": paths},
        metadata={"version": module.__protocol_version__},
        buffers=buffers,
        target_name="jupyter.widget",
        target_module=None,
    )
