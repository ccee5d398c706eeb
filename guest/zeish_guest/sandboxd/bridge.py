"""Carries Jupyter messages between the link and one kernel's sockets, without reading them."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
from collections.abc import Callable
from socket import create_server
from typing import Any

import zmq

from zeish_guest import local, wire
from zeish_guest.sandboxd.calls import hub

_PORTS = {"shell": 1, "control": 2, "stdin": 3, "iopub": 4, "hb": 5}
_LOOPBACK = "127.0.0.1"
_DELIMITER = b"<IDS|MSG>"
_CONGESTED = 2 << 20
_context = zmq.Context()

by_socket: dict[Any, Bridge] = {}
"""The sockets that the loop reads."""
by_channel: dict[wire.Channel, Bridge] = {}


def _marked(metadata: bytes) -> bytes:
    """A reply's metadata, with word that the host need not ask for the cell's files."""
    rest = metadata.lstrip()[1:].lstrip()
    return b'{"zeish_no_files": true' + (b"" if rest.startswith(b"}") else b", ") + rest


def _free_ports() -> dict[str, int]:
    with contextlib.ExitStack() as stack:
        return {name: stack.enter_context(create_server((_LOOPBACK, 0))).getsockname()[1] for name in _PORTS}


def _request(kind: str) -> list[bytes]:
    header = {"msg_id": os.urandom(16).hex(), "msg_type": kind, "version": "5.3"}
    header |= {"session": "sandboxd", "username": "sandboxd", "date": "1970-01-01T00:00:00Z"}
    return [_DELIMITER, b"", json.dumps(header).encode(), b"{}", b"{}", b"{}"]


def end_channel(channel: wire.Channel, ending: dict[str, Any]) -> None:
    """Close a channel to a kernel that has ended. iopub's last message, which has one part, says how."""
    if channel.name.startswith("jupyter.iopub"):
        channel.send(wire.encode(ending))
    channel.close()


def signal_congestion() -> None:
    for bridge in set(by_channel.values()):
        bridge.signal_congestion()


class Bridge:
    """The thread that makes it calls `wait_for_kernel`. From then on it is the loop's alone."""

    def __init__(self, folder: str, *, drops_unheard: bool, tcp: bool) -> None:
        """With `drops_unheard`, output is dropped once its host has gone, as in a copy, until another listens.

        `tcp` is for a kernel that may not know Unix sockets, as Deno's doesn't.
        """
        self._drops_unheard = drops_unheard
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        self._channels: dict[Any, wire.Channel] = {}
        ports = _free_ports() if tcp else _PORTS
        transport, address = ("tcp", _LOOPBACK) if tcp else ("ipc", f"{folder}/port")
        connection = {"transport": transport, "ip": address, "signature_scheme": "hmac-sha256"}
        with open(f"{folder}/{local.CONNECTION_FILE}", "w") as file:
            # No key: these sockets are inside the guest, and the host signs what leaves it.
            json.dump({**connection, "key": "", **{f"{name}_port": ports[name] for name in ports}}, file)
        with open(f"{folder}/{local.CONGESTED}", "w+b") as flag:
            flag.truncate(1)
            self._congested = mmap.mmap(flag.fileno(), 1)
        for name in wire.JUPYTER_CHANNELS:
            socket = self._sockets[name] = _context.socket(zmq.SUB if name == "iopub" else zmq.DEALER)
            socket.hwm = 0  # a full queue would drop output; the kernel is slowed instead
            socket.linger = 0
            if name == "iopub":
                socket.subscribe(b"")
            else:
                socket.identity = b"sandboxd"
            socket.connect(f"{transport}://{address}{':' if tcp else '-'}{ports[name]}")

    def wait_for_kernel(self, worth_waiting: Callable[[], bool]) -> bool:
        """Ask until the kernel answers on iopub too, which drops all that is sent before it has a reader."""
        shell, iopub = self._sockets["shell"], self._sockets["iopub"]
        while worth_waiting():
            shell.send_multipart(_request("kernel_info_request"))
            while not shell.poll(100):
                if not worth_waiting():
                    return False
            shell.recv_multipart()
            if iopub.poll(200):
                return True
        return False

    def interrupt(self) -> None:
        """Nobody waits for the reply, so the host drops it."""
        if not (control := self._sockets["control"]).closed:
            control.send_multipart(_request("interrupt_request"))

    def _socket(self, channel: wire.Channel) -> zmq.Socket[bytes]:
        return self._sockets[channel.name.removeprefix("jupyter.").partition("@")[0]]

    def attach(self, channel: wire.Channel) -> None:
        socket = self._socket(channel)
        self._channels[socket] = channel
        by_channel[channel] = by_socket[socket] = self
        hub.poller.register(socket, zmq.POLLIN)

    def detach(self, channel: wire.Channel) -> None:
        socket = self._socket(channel)
        del by_channel[channel]
        if self._channels.get(socket) is channel:
            del self._channels[socket]
            self._congested[0] = False
            if not self._drops_unheard:
                hub.poller.unregister(socket)
                del by_socket[socket]

    def to_kernel(self, channel: wire.Channel) -> None:
        socket = self._socket(channel)
        for part in (_DELIMITER, b""):
            socket.send(part, zmq.SNDMORE)
        *parts, last = wire.unpack(channel.take())
        for part in parts:
            socket.send(part, zmq.SNDMORE)
        socket.send(last)

    def to_host(self, socket: zmq.Socket[bytes]) -> None:
        frame = socket.recv(copy=False)
        parts = [frame.bytes]
        while frame.more:
            frame = socket.recv(copy=False)
            parts.append(frame.bytes)
        channel = self._channels.get(socket)
        if not channel or _DELIMITER not in parts:
            return
        parts = parts[parts.index(_DELIMITER) + 2 :]
        size = sum(map(len, parts))
        if size > wire.MAX_MESSAGE - wire.MAX_FRAME:
            parts = [*parts[:2], b'{"zeish_too_large": %d}' % size, b"{}"]
        elif socket is self._sockets["shell"] and len(parts) > 2 and hub.no_files_to_send():
            parts[2] = _marked(parts[2])
        channel.send(wire.pack(parts))

    def signal_congestion(self) -> None:
        iopub = self._channels.get(self._sockets["iopub"])
        self._congested[0] = bool(iopub and iopub.backlog > _CONGESTED)

    def close(self, ending: dict[str, Any]) -> bool:
        """Pass on the kernel's last messages, and how it ended. Returns whether a host was there to hear."""
        for socket, channel in self._channels.items():
            while socket.poll(0):
                self.to_host(socket)
            end_channel(channel, ending)
        for channel in [channel for channel, bridge in by_channel.items() if bridge is self]:
            del by_channel[channel]
        for socket in self._sockets.values():
            if by_socket.pop(socket, None):
                hub.poller.unregister(socket)
            socket.close()
        return bool(self._channels)
