"""A remote kernel's WebSocket frames: a name, then a Jupyter message's parts or one JSON object.

The names of Jupyter's channels carry messages. Besides, a client sends `start`, `interrupt` and `shutdown`,
and a server answers `accepted` or `refused`, and says `ended` if the kernel dies. Both send `call`, whose one part
is for `calls.py`, once the server has accepted the start. A `start` and its `accepted` say how many frames each side
has had, and so does an `ack` now and then: see `outbox.py`.
"""

from __future__ import annotations

import json
import math

from zeish_guest import wire
from zeish_kernel.base.weight import weight
from zeish_kernel.kernel.message import Json, Message

ROUTE = "/kernels/channels"
CALL, ACK = "call", "ack"
CHANNELS = ("shell", "control", "stdin", "iopub")


def encode(name: str, subject: Message | Json | bytes) -> bytes:
    if isinstance(subject, bytes):
        return wire.pack([name.encode(), subject])
    parts = subject.parts() if isinstance(subject, Message) else [json.dumps(subject).encode()]
    return wire.pack([name.encode(), *parts])


def decode(frame: str | bytes, most: float = math.inf) -> tuple[str, Message | Json | bytes]:
    """Raises `wire.ProtocolError`. No JSON that weighs over `most` is read."""
    if isinstance(frame, str) or len(parts := wire.unpack(frame)) < 2:
        raise wire.ProtocolError("a frame with no name or no content")
    name = parts[0].decode(errors="replace")
    if name in CHANNELS:
        return name, Message.from_parts(parts[1:], most)
    if (
        most < math.inf
        and weight((wire.unpack(parts[1]) or [b""])[0] if name == CALL else parts[1], most) > most
    ):
        raise wire.ProtocolError("a frame with too much JSON")
    return name, parts[1] if name == CALL else wire.load_object(parts[1])
