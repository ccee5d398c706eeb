"""How sandboxd and a Python kernel talk inside the guest: calls on unix connections.

A snapshot resets the link to the host, but never these sockets.
"""

from __future__ import annotations

import os
import socket
from typing import Any

from zeish_guest import wire

RUN = "/run/zeish"
WRITTEN = f"{RUN}/disk/upper"
"""The machine's own disk: all that differs from its image."""
CODE = f"{RUN}/lib"
MAGICS = f"{RUN}/magics.sock"
"""Where sandboxd takes the magics' requests to the host."""
LATEST_COPY = f"{RUN}/latest-copy.json"
"""See `shell/workers.py`."""
KERNELS = f"{RUN}/kernels"
"""Each kernel has a folder in here, named `CONTEXT.NUMBER`, with these files."""
IMPORT_MARK = "/.//."
"""Ends the path of a folder that `import` lists."""
CONNECTION_FILE = "connection.json"
AGENT = "agent.sock"
"""Where the kernel takes sandboxd's calls."""
CONGESTED = "congested"
"""One shared byte, which is 1 while output leaves the machine more slowly than it is made."""
LAST_CELL = "last-cell"
"""See `last_cell.py`."""

Message = tuple[dict[str, Any], list[bytes]]


def entry_point(module: str) -> list[str]:
    """Python's arguments that run the `main` of one of our modules, which aren't on an image's path."""
    return ["-c", f"import sys; sys.path[0] = {CODE!r}; from zeish_guest.{module} import main; main()"]


def listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    os.chmod(path, 0o666)
    listener.listen(16)
    return listener


def send(connection: socket.socket, data: dict[str, Any], *blobs: bytes) -> None:
    message = wire.encode(data, *blobs)
    connection.sendall(len(message).to_bytes(8, "big") + message)


def receive(connection: socket.socket) -> Message:
    return wire.decode(_read(connection, int.from_bytes(_read(connection, 8), "big")))


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(None)  # whatever default the user's code has set
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def call(path: str, data: dict[str, Any], *blobs: bytes) -> Message:
    with connect(path) as connection:
        send(connection, data, *blobs)
        return receive(connection)


def _read(connection: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        piece = connection.recv(min(size, 1 << 20))
        if not piece:
            raise ConnectionError("the other process closed the connection")
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
