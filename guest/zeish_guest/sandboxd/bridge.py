"""Carries Jupyter messages between the link and ipykernel's sockets, without reading them."""

from __future__ import annotations

import mmap
from typing import Any

import zmq

from zeish_guest import local, wire
from zeish_guest.sandboxd.calls import hub

PORTS = {"shell": 1, "control": 2, "stdin": 3, "iopub": 4, "hb": 5}
ADDRESS = f"{local.RUN}/kernel/port"
_DELIMITER = b"<IDS|MSG>"
_CONGESTED = 2 << 20


def _marked(metadata: bytes) -> bytes:
    """A reply's metadata, with word that the host need not ask for the cell's files."""
    rest = metadata.lstrip()[1:].lstrip()
    return b'{"zeish_no_files": true' + (b"" if rest.startswith(b"}") else b", ") + rest


class Bridge:
    def __init__(self, poller: zmq.Poller) -> None:
        self._poller = poller
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        self._channels: dict[Any, wire.Channel] = {}
        context = zmq.Context()
        for name in ("shell", "control", "stdin", "iopub"):
            socket = context.socket(zmq.SUB if name == "iopub" else zmq.DEALER)
            socket.hwm = 0  # a full queue would drop output; the kernel is slowed instead
            if name == "iopub":
                socket.subscribe(b"")
            else:
                socket.identity = b"sandboxd"
            socket.connect(f"ipc://{ADDRESS}-{PORTS[name]}")
            self._sockets[f"jupyter.{name}"] = socket
        with open(local.CONGESTED, "w+b") as file:
            file.truncate(1)
            self._congested = mmap.mmap(file.fileno(), 1)

    @property
    def names(self) -> list[str]:
        return list(self._sockets)

    def carries(self, channel: wire.Channel) -> bool:
        return channel.name in self._sockets

    def attach(self, channel: wire.Channel) -> None:
        socket = self._sockets[channel.name]
        self._channels[socket] = channel
        self._poller.register(socket, zmq.POLLIN)

    def detach(self, channel: wire.Channel) -> None:
        socket = self._sockets[channel.name]
        if self._channels.get(socket) is channel:
            del self._channels[socket]
            self._poller.unregister(socket)

    def to_kernel(self, channel: wire.Channel) -> None:
        socket = self._sockets[channel.name]
        for part in (_DELIMITER, b""):
            socket.send(part, zmq.SNDMORE)
        *parts, last = wire.unpack(channel.take())
        for part in parts:
            socket.send(part, zmq.SNDMORE)
        socket.send(last)

    def to_host(self, socket: zmq.Socket[bytes]) -> None:
        channel = self._channels.get(socket)
        if not channel:
            return
        frame = socket.recv(copy=False)
        parts = [frame.bytes]
        while frame.more:
            frame = socket.recv(copy=False)
            parts.append(frame.bytes)
        if _DELIMITER not in parts:
            return
        parts = parts[parts.index(_DELIMITER) + 2 :]
        size = sum(map(len, parts))
        if size > wire.MAX_MESSAGE - wire.MAX_FRAME:
            parts = [*parts[:2], b'{"zeish_too_large": %d}' % size, b"{}"]
        elif channel.name == "jupyter.shell" and len(parts) > 2 and hub.no_files_to_send():
            parts[2] = _marked(parts[2])
        channel.send(wire.pack(parts))

    def signal_congestion(self) -> None:
        iopub = self._channels.get(self._sockets["jupyter.iopub"])
        self._congested[0] = bool(iopub and iopub.backlog > _CONGESTED)
