"""How the provisioner and its relay agree to restart a kernel without ending the relay, or its machine.

Jupyter restarts a kernel by waiting for its process to end and launching another. So the relay ends the guest's
processes, closes its sockets and says `STOPPED`, and the provisioner reports that as an exit. At the launch it
says `RESUME`. The relay answers `RESUMED`, or else exits, and leaves a snapshot for a new one.

While a relay that is ending still moves files or saves its machine, it says `MOVING` each second,
and the provisioner lets it be.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket

STOPPED, RESUME, RESUMED, MOVING = b"s", b"r", b"R", b"m"
WAIT_SECONDS = 5
"""How long a stopped relay waits for the launch."""


class RestartChannel:
    """Either end of their socket pair."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        end.set_inheritable(False)
        self._socket = end

    def say(self, word: bytes) -> None:
        with contextlib.suppress(OSError):  # the other has gone, which `heard` shows
            self._socket.send(word)

    def heard(self) -> bytes | None:
        """The next word, nothing yet, or b"" once the other has gone."""
        try:
            return self._socket.recv(1)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    async def hear(self) -> bytes:
        try:
            return await asyncio.get_running_loop().sock_recv(self._socket, 1)
        except OSError:
            return b""

    def close(self) -> None:
        self._socket.close()
