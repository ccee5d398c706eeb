"""The line that opens a shell in this kernel's machine. It runs on this computer, so no server may supply it."""

import shlex
import sys

from zeish_kernel.base.home import Home
from zeish_kernel.kernel.message import PANEL_REQUEST, Message


def is_asked_for(message: Message) -> bool:
    return message.kind == PANEL_REQUEST and message.content.get("op") == "terminal"


def answer(request: Message, key: str) -> Message:
    """With `exec`, nothing that is typed for the machine can reach a shell of the host's."""
    words = [
        "env",
        f"ZEISH_HOME={Home().path}",
        sys.executable,
        "-P",
        "-m",
        "zeish_kernel",
        "shell",
        key,
        "--reopen",
    ]
    return request.reply({"status": "ok", "value": {"line": f"exec {shlex.join(words)}"}})
