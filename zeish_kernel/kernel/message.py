"""Jupyter messages, apart from any socket or signature."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from zeish_guest import wire
from zeish_kernel.base.weight import weight

Json = dict[str, Any]
PROTOCOL = "5.5"
PANEL_REQUEST = "zeish_request"
"""The JupyterLab extension's, which the host answers itself."""
ENVS = "zeish_envs"
NOTE = "zeish_note"
"""In an output's metadata, it marks a line of the host's."""
TOO_LARGE = "zeish_too_large"
"""In a message's metadata: all but its header and its parent has been dropped."""
FEATURE = "zeish"
"""Among a kernel's `supported_features`, it tells the extension that it may send those."""
FORK_TABLE = "application/vnd.zeish.fork+json"
ASK_EXIT = {"source": "ask_exit", "keepkernel": False}
_LONGEST_HEADER = 1 << 16


def format_date(date: datetime) -> str:
    return date.astimezone(UTC).isoformat().replace("+00:00", "Z")


def new_header(kind: str, session: str) -> Json:
    return {
        "msg_id": os.urandom(16).hex(),
        "msg_type": kind,
        "username": "zeish",
        "session": session,
        "date": format_date(datetime.now(UTC)),
        "version": PROTOCOL,
    }


@dataclass
class Message:
    header: Json
    parent: Json
    metadata: Json
    content: Json
    buffers: list[bytes] = field(default_factory=list)
    weight: int = field(default=0, compare=False, repr=False)
    """The memory that its JSON takes, if it was read with a limit."""

    @classmethod
    def new(cls, kind: str, content: Json, parent: Message | None = None) -> Message:
        return cls(new_header(kind, "zeish"), parent.header if parent else {}, {}, content)

    @classmethod
    def from_parts(cls, parts: list[bytes], most: float = math.inf) -> Message:
        """Raises `wire.ProtocolError` unless these are a header, parent, metadata, content and buffers.

        One that weighs over `most` is not read, and is marked `TOO_LARGE`.
        """
        if len(parts) < 4:
            raise wire.ProtocolError("a Jupyter message of fewer than four parts")
        heavy = sum(weight(part, most) for part in parts[:4]) if most < math.inf else 0
        if heavy > most:
            parts = [
                parts[0][:_LONGEST_HEADER],
                parts[1][:_LONGEST_HEADER],
                b'{"%b": 1}' % TOO_LARGE.encode(),
                b"{}",
            ]
        header, parent, metadata, content = map(wire.load_object, parts[:4])
        names = (
            header.get("msg_id"),
            header.get("msg_type"),
            parent.get("msg_id", ""),
            parent.get("msg_type", ""),
        )
        if not all(isinstance(name, str) and len(name) < 256 for name in names):
            raise wire.ProtocolError("a Jupyter message with no usable id or type")
        return cls(header, parent, metadata, content, parts[4:], 0 if heavy > most else heavy)

    def parts(self) -> list[bytes]:
        objects = self.header, self.parent, self.metadata, self.content
        return [*(json.dumps(part).encode() for part in objects), *self.buffers]

    @property
    def id(self) -> str:
        return str(self.header["msg_id"])

    @property
    def kind(self) -> str:
        return str(self.header["msg_type"])

    @property
    def parent_id(self) -> str:
        return str(self.parent.get("msg_id", ""))

    @property
    def is_idle(self) -> bool:
        return self.kind == "status" and self.content.get("execution_state") == "idle"

    @property
    def asks_to_exit(self) -> bool:
        """It is the reply to a cell that called `exit()`."""
        payload = self.content.get("payload")
        return isinstance(payload, list) and ASK_EXIT in payload

    def reply(self, content: Json) -> Message:
        return Message.new(self.kind.removesuffix("_request") + "_reply", content, self)


def execute_request(code: str, *, store_history: bool = True) -> Message:
    content = {"code": code, "silent": False, "store_history": store_history, "user_expressions": {}}
    return Message.new("execute_request", {**content, "allow_stdin": False, "stop_on_error": False})


def silent_request(code: str) -> Message:
    """A cell of the host's own, which has no number and no output, and is no step."""
    request = execute_request(code, store_history=False)
    request.content["silent"] = True
    return request


def error_content(name: str, text: str) -> Json:
    return {"ename": name, "evalue": text, "traceback": [f"\x1b[31m{name}\x1b[0m: {text}"]}


def refusal(error: Exception) -> Json:
    """The content of a reply."""
    return {"status": "error", **error_content(type(error).__name__, str(error))}


def placeholder_info() -> Json:
    """A `kernel_info_reply` for a kernel that has no machine to ask."""
    language = {"name": "python", "version": "3", "mimetype": "text/x-python", "file_extension": ".py"}
    return {
        "status": "ok",
        "protocol_version": PROTOCOL,
        "implementation": "zeish",
        "implementation_version": "1",
        "language_info": {**language, "codemirror_mode": {"name": "ipython", "version": 3}},
        "banner": "The machine is not running yet. A cell will show why.",
        "help_links": [],
        "supported_features": [FEATURE],
    }
