"""Serves today's workspace in a machine from an earlier release, as a process beside that release's sandboxd.

The host reaches it on a port of the guest's loopback. Each connection is one call, and begins with its name.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
from collections.abc import Iterator
from typing import Any, cast

from zeish_guest import local, wire
from zeish_guest.sandboxd.calls import Call
from zeish_guest.sandboxd.processes import defaults
from zeish_guest.services import workspace


class _Call:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.name = self.receive()[0]["name"].removeprefix("tree.")
        self.args, self.blobs = self.receive()

    @property
    def ended(self) -> bool:
        return bool(select.select([self._connection], [], [], 0)[0])

    def receive(self) -> local.Message:
        return local.receive(self._connection)

    def pieces(self) -> Iterator[bytes]:
        while blobs := self.receive()[1]:
            yield from blobs

    def send(self, data: dict[str, Any], *blobs: bytes) -> None:
        local.send(self._connection, data, *blobs)


def _serve(connection: socket.socket) -> None:
    with connection, contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        call = _Call(connection)
        try:
            if (answer := getattr(workspace.start(), f"do_{call.name}")(cast(Call, call))) is not None:
                call.send(answer)
        except Exception as error:
            call.send({"error": str(error), "kind": type(error).__name__})
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(1 << 16):
            pass


def main(user: str) -> None:
    """Returns once it listens. It leaves its command's session and cgroup, so that a restart doesn't end it."""
    defaults.user = user
    listener = socket.create_server(("127.0.0.1", wire.STANDALONE_PORT))
    if os.fork():
        return
    os.setsid()
    for fd in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    with contextlib.suppress(OSError), open("/sys/fs/cgroup/cgroup.procs", "w") as top:
        top.write("0")
    workspace.start(booted=False)
    while True:
        threading.Thread(target=_serve, args=(listener.accept()[0],), daemon=True).start()
