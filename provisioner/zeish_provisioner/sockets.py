"""The five ZMQ sockets of a kernel, and the signatures on their messages. The key goes no further."""

from __future__ import annotations

import asyncio
import hmac
import json
import os
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import zmq

_DELIMITER = b"<IDS|MSG>"
_REMEMBERED_SIGNATURES = 1 << 14
_QUEUE = 4096
TRACKED = 8 * 1024
"""Smaller messages are bounded by the queue's length alone, and larger ones by `unsent`."""


class Sockets:
    def __init__(self, connection_file: Path) -> None:
        """Bind at once, so that clients can connect while the machine starts."""
        self._file = connection_file
        self._seen: dict[bytes, None] = {}
        self._open(_read_or_create(connection_file))

    def reopen(self) -> bool:
        """After `close`, bind by the file as it is now. Returns False if that fails, or its key is another."""
        try:
            info = json.loads(self._file.read_text())
            if str(info.get("key", "")).encode() != self.key:
                return False
            self._open(info)
        except (OSError, ValueError, zmq.ZMQError):
            return False
        return True

    def _open(self, info: dict[str, Any]) -> None:
        self.key = str(info.get("key", "")).encode()
        self._digest = str(info.get("signature_scheme", "hmac-sha256")).removeprefix("hmac-")
        self._context = zmq.Context()
        self._large: deque[tuple[zmq.MessageTracker, int]] = deque()
        self._large_size = 0
        self._poll: Callable[[str], None] = lambda name: None
        kinds = {
            "shell": zmq.ROUTER,
            "control": zmq.ROUTER,
            "stdin": zmq.ROUTER,
            "iopub": zmq.XPUB,
            "hb": zmq.ROUTER,
        }
        before = dict(info)
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        for name, kind in kinds.items():
            self._sockets[name] = self._context.socket(kind)
            self._bind(name, info)
        if info != before:
            _write(self._file, info)
        self._heart = threading.Thread(target=_echo, args=(self._sockets.pop("hb"),), daemon=True)
        self._heart.start()

    def _bind(self, name: str, info: dict[str, Any]) -> None:
        socket = self._sockets[name]
        socket.linger = 1000
        if name == "iopub":
            socket.sndhwm = _QUEUE
            socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        else:
            socket.router_handover = 1
        if info.get("curve_secretkey"):
            socket.curve_secretkey = info["curve_secretkey"].encode()
            socket.curve_publickey = info["curve_publickey"].encode()
            socket.curve_server = True
        ip, port = info.setdefault("ip", "127.0.0.1"), info.get(f"{name}_port")
        if info.setdefault("transport", "tcp") == "ipc":
            port = port or next(n for n in range(1, 1 << 16) if not os.path.exists(f"{ip}-{n}"))
            socket.bind(f"ipc://{ip}-{port}")
        elif port:
            socket.bind(f"tcp://{ip}:{port}")
        else:
            port = socket.bind_to_random_port(f"tcp://{ip}")
        info[f"{name}_port"] = port

    def _sign(self, parts: list[bytes]) -> bytes:
        if not self.key:
            return b""
        signature = hmac.new(self.key, digestmod=self._digest)
        for part in parts[:4]:
            signature.update(part)
        return signature.hexdigest().encode()

    def listen(
        self,
        on_message: Callable[[str, list[bytes], list[bytes]], None],
        on_subscribe: Callable[[bytes], None],
    ) -> None:
        """`on_message` gets a channel, the sender's address and the parts of each rightly signed message."""

        def poll(name: str) -> None:
            socket = self._sockets.get(name)
            while socket and cast(int, socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
                frames = socket.recv_multipart()
                if name == "iopub":
                    if frames[0][:1] == b"\x01":
                        on_subscribe(frames[0][1:])
                elif _DELIMITER in frames[:-1]:
                    at = frames.index(_DELIMITER)
                    if self._authentic(frames[at + 1], frames[at + 2 :]):
                        on_message(name, frames[:at], frames[at + 2 :])

        self._poll = poll
        loop = asyncio.get_running_loop()
        for name, socket in self._sockets.items():
            loop.add_reader(socket.fileno(), poll, name)
            loop.call_soon(poll, name)

    def _authentic(self, signature: bytes, parts: list[bytes]) -> bool:
        if not self.key:
            return True
        if signature in self._seen or not hmac.compare_digest(signature, self._sign(parts)):
            return False
        self._seen[signature] = None
        if len(self._seen) > _REMEMBERED_SIGNATURES:
            del self._seen[next(iter(self._seen))]
        return True

    def send(self, channel: str, address: list[bytes], parts: list[bytes]) -> None:
        if not (socket := self._sockets.get(channel)):
            return
        frames = [*address, _DELIMITER, self._sign(parts), *parts]
        size = sum(map(len, parts))
        if channel == "iopub" and size > TRACKED:
            largest = max(range(len(frames)), key=lambda n: len(frames[n]))
            tracked = zmq.Frame(frames[largest], track=True, copy=False)
            socket.send_multipart([*frames[:largest], tracked, *frames[largest + 1 :]], copy=False)
            assert tracked.tracker
            self._large.append((tracked.tracker, size))
            self._large_size += size
        else:
            socket.send_multipart(frames)
        # ZMQ's descriptor is edge-triggered, and a send can swallow the edge of a message that has come.
        asyncio.get_running_loop().call_soon(self._poll, channel)

    @property
    def unsent(self) -> int:
        """The bytes of large iopub messages that some client has yet to take."""
        while self._large and self._large[0][0].done:
            self._large_size -= self._large.popleft()[1]
        return self._large_size

    def close(self) -> None:
        loop = asyncio.get_running_loop()
        while self._sockets:
            socket = self._sockets.popitem()[1]
            loop.remove_reader(socket.fileno())
            socket.close()
        self._context.term()


def _echo(socket: zmq.Socket[bytes]) -> None:
    try:
        zmq.proxy(socket, socket)
    except zmq.ContextTerminated:
        socket.close(0)


def _read_or_create(path: Path) -> dict[str, Any]:
    """As ipykernel does, make the file if the caller only named it."""
    try:
        return dict(json.loads(path.read_text()))
    except FileNotFoundError:
        return {"key": os.urandom(16).hex(), "signature_scheme": "hmac-sha256"}


def _write(path: Path, info: dict[str, Any]) -> None:
    draft = path.with_name(f"{path.name}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump(info, file, indent=2)
    draft.replace(path)
