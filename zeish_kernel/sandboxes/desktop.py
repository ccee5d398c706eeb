"""The mouse and the keyboard, as arguments for the guest's xdotool. No shell sees them."""

from __future__ import annotations

import re

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import InvalidArgumentException
from zeish_kernel.api.records import Done
from zeish_kernel.sandboxes.host import Host, handles

_BUTTONS = {"left": "1", "middle": "2", "right": "3"}
_WHEEL = {"up": "4", "down": "5", "left": "6", "right": "7"}
_KEYS = {
    **{name.lower(): name for name in ("Return", "Tab", "Escape", "BackSpace", "Delete", "Insert", "Menu")},
    **{name.lower(): name for name in ("Up", "Down", "Left", "Right", "Home", "End", "Page_Up", "Page_Down")},
    **{"enter": "Return", "esc": "Escape", "del": "Delete", "pageup": "Page_Up", "pagedown": "Page_Down"},
    **{"control": "ctrl", "cmd": "super", "win": "super", "space": "space"},
}


def _key(name: str) -> str:
    return name.upper() if re.fullmatch(r"f\d+", name) else _KEYS.get(name.lower(), name)


def _mouse(use: ops.UseMouse) -> list[str]:
    if (use.x is None) != (use.y is None) or (use.action == "move" and use.x is None):
        raise InvalidArgumentException("A place on the screen needs both `x` and `y`.")
    words = [] if use.x is None else ["mousemove", str(use.x), str(use.y)]
    button = _WHEEL[use.direction] if use.action == "scroll" else _BUTTONS[use.button]
    if use.action in ("click", "scroll"):
        words += ["click", "--repeat", str(use.count), "--delay", "30", button]
    elif use.action != "move":
        words += ["mousedown" if use.action == "press" else "mouseup", button]
    return words


@handles(ops.UseMouse, ops.TypeText, ops.PressKey)
async def send_input(host: Host, operation: ops.UseMouse | ops.TypeText | ops.PressKey) -> Done:
    machine = host.box(operation.sandbox_id).machine
    if isinstance(operation, ops.UseMouse):
        words = _mouse(operation)
    elif isinstance(operation, ops.TypeText):
        words = ["type", "--", operation.text]
    else:
        words = ["key", "--", "+".join(map(_key, operation.key.split("+")))]
    await machine.call("desktop.input", {"words": words}, seconds=300)
    return Done()
