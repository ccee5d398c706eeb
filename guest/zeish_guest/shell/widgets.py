"""Brings a frontend's widgets back in step with a kernel that has been rewound."""

from __future__ import annotations

import sys
from typing import Any


def resync(kernel: Any, known: list[str]) -> list[str]:
    """Send each widget's state, opening it again unless its comm is `known`. Returns the live comms."""
    module = sys.modules.get("ipywidgets.widgets.widget")
    if module:
        for comm_id, widget in list(getattr(module, "_instances", {}).items()):
            if widget.comm is None:
                continue
            if comm_id in known:
                widget.send_state()
                continue
            state, paths, buffers = module._remove_buffers(widget.get_state())
            widget.comm.publish_msg(
                "comm_open",
                data={"state": state, "buffer_paths": paths},
                metadata={"version": module.__protocol_version__},
                buffers=buffers,
                target_name="jupyter.widget",
                target_module=None,
            )
    return list(kernel.comm_manager.comms)
