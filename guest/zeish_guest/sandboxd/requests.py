"""What the guest asks of the host, on the one channel that the host opens for it."""

from __future__ import annotations

import contextlib
import socket
import threading
from typing import NoReturn

from zeish_guest import local, wire
from zeish_guest.sandboxd.calls import Call, Ended, hub


class Requests:
    def __init__(self) -> None:
        self._channel: wire.Channel | None = None
        self._wakes = 0

    def attach(self, channel: wire.Channel) -> None:
        self._channel = channel
        hub.wake(self)

    def woke(self) -> None:
        """This machine is a copy, and is ready: a request that was under way in the original returns."""
        with hub.lock:
            self._wakes += 1
            hub.wake(self)

    def _open_call(self) -> Call:
        with hub.lock:
            hub.wait(self, lambda: self._channel and not self._channel.closed)
            assert self._channel
            return Call(self._channel)

    def serve(self) -> NoReturn:
        listener = local.listen(local.MAGICS)
        while True:
            connection, _ = listener.accept()
            with connection, contextlib.suppress(OSError, wire.ProtocolError):
                self._forward(connection)

    def _forward(self, connection: socket.socket) -> None:
        data, blobs = local.receive(connection)
        call, wakes = self._open_call(), self._wakes
        try:
            call.send(data, *blobs)
            data, blobs = call.receive()
        except Ended:
            with hub.lock:
                hub.wait(self, lambda: self._wakes != wakes)
            data, blobs = {"copy": True}, []
        local.send(connection, data, *blobs)

    def start(self) -> None:
        threading.Thread(target=self.serve, daemon=True).start()


requests = Requests()
