"""Clients' connections. Each tenant and each sandbox has a share of them, and idle ones make way for new ones."""

from __future__ import annotations

import asyncio
import socket
import ssl
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from tornado.httpserver import HTTPServer
from tornado.iostream import IOStream, SSLIOStream

from zeish_kernel.api.exceptions import CapacityException
from zeish_kernel.server.limits import MAX_JSON

_MOST_OF_A_SANDBOX = 256
_MOST_BYTES = 4 * MAX_JSON
"""Of the JSON in one tenant's open requests, and in the answers that wait for its clients."""
_SMALL = 1 << 16
_IDLE_SECONDS = 0.5
"""A connection that is younger may have a request on its way."""
_POLL_SECONDS = 0.05


@dataclass
class Use:
    """A request that has been admitted."""

    tenant: str
    key_id: str
    subject: object
    """The sandbox whose token it has, or None."""
    size: int = 0
    is_socket: bool = False
    is_answered: bool = False
    """Its client has yet to read the end."""


class Connections:
    def __init__(self, most: int, tenants: Callable[[], int]) -> None:
        self.is_draining = False
        self._most, self._tenants = most, tenants
        self._idle: dict[IOStream, float] = {}
        """Since when, the longest first. A stranger's counts as idle whatever it sends."""
        self._busy: dict[IOStream, Use] = {}
        self._counts: Counter[object] = Counter()
        self._sizes: Counter[str] = Counter()

    async def accept(self, listener: socket.socket, server: HTTPServer, tls: ssl.SSLContext | None) -> None:
        """While there is no room, new clients wait in the listener's queue."""
        loop = asyncio.get_running_loop()
        while True:
            while not self._make_room():
                await asyncio.sleep(_POLL_SECONDS)
            try:
                connection, address = await loop.sock_accept(listener)
                stream = (
                    SSLIOStream(tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False))
                    if tls
                    else IOStream(connection)
                )
            except OSError:  # the client has gone, or the host has no descriptor left
                await asyncio.sleep(_POLL_SECONDS)
                continue
            self._idle[stream] = time.monotonic()
            server.handle_stream(stream, address)
            await asyncio.sleep(0)

    def _make_room(self) -> bool:
        if len(self._idle) + len(self._busy) >= self._most:
            self.sweep()
        if len(self._idle) + len(self._busy) >= self._most:
            self._close_idle(1 + self._most // 16)
        return len(self._idle) + len(self._busy) < self._most

    def _close_idle(self, most: int) -> None:
        for stream, since in list(self._idle.items())[:most]:
            if time.monotonic() - since > _IDLE_SECONDS:
                del self._idle[stream]
                stream.close()

    def sweep(self, is_withdrawn: Callable[[Use], bool] = lambda use: False) -> None:
        """Forget those that have closed, and cut those that have lost their right."""
        for stream, use in list(self._busy.items()):
            if stream.closed() or is_withdrawn(use):
                self._release(stream)
                stream.close()
            elif use.is_answered:
                self.finish(stream)
        self._idle = {stream: since for stream, since in self._idle.items() if not stream.closed()}

    def take(self, stream: IOStream, use: Use) -> None:
        """Some connections are always left, on which others can be refused."""
        self._release(stream)
        if self._full_share(use):
            self.sweep()
        if full := self._full_share(use):
            raise CapacityException(
                f"{full} has as many open requests as it may", "end some, or try again later"
            )
        self._idle.pop(stream, None)
        self._busy[stream] = use
        self._counts.update([use.tenant, (use.tenant, use.subject)])

    def _full_share(self, use: Use) -> str:
        of_all = self._most * 3 // 4
        of_tenant = of_all // 2 if self._tenants() > 1 else of_all
        if use.subject and self._counts[use.tenant, use.subject] >= min(of_tenant // 3, _MOST_OF_A_SANDBOX):
            return "This sandbox"
        if self._counts[use.tenant] >= of_tenant:
            return "This tenant"
        return "The server" * (len(self._busy) >= of_all)

    def hold(self, stream: IOStream, size: int) -> None:
        """Its request now has so many bytes in memory."""
        if (use := self._busy.get(stream)) and self._lacks_room(use, size):
            self.sweep()
        if use := self._busy.get(stream):
            if self._lacks_room(use, size):
                raise CapacityException(
                    f"This tenant's open requests and unread answers hold {_MOST_BYTES >> 20} MiB of JSON",
                    "try again later",
                )
            self._sizes[use.tenant] += size - use.size
            use.size = size

    def _lacks_room(self, use: Use, size: int) -> bool:
        """An answer of any size has room where a request would."""
        others = self._sizes[use.tenant] - use.size
        return size > max(use.size, _SMALL) and others + min(size, MAX_JSON) > _MOST_BYTES

    def finish(self, stream: IOStream) -> None:
        """Its request has been answered. A large one counts until the client has it all."""
        if (use := self._busy.get(stream)) and use.size > _SMALL and not stream.closed() and stream.writing():
            use.is_answered = True
        else:
            self._release(stream)

    def _release(self, stream: IOStream) -> None:
        if use := self._busy.pop(stream, None):
            self._sizes[use.tenant] -= use.size
            self._counts -= Counter([use.tenant, (use.tenant, use.subject)])
            self._idle[stream] = time.monotonic()

    async def drain(self, seconds: float) -> None:
        """Let open requests end by themselves, for so long. A WebSocket wouldn't."""
        self.is_draining, deadline = True, time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.sweep()
            self._close_idle(self._most)
            if not self._idle and all(use.is_socket for use in self._busy.values()):
                return
            await asyncio.sleep(_POLL_SECONDS)
