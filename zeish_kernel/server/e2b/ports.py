"""HTTP and WebSockets to a sandbox's own ports, by its host name and, unless it is public, its traffic token.

Each request gets a connection of its own to the guest, and is written anew. So no byte of a client's next request,
which may hold the key, can follow it there.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from http.client import responses
from urllib.parse import unquote

import h11
from tornado.httputil import HTTPServerRequest
from tornado.iostream import IOStream, StreamClosedError
from tornado.routing import Matcher

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import (
    AuthenticationException,
    InvalidArgumentException,
    NotFoundException,
    SandboxException,
)
from zeish_kernel.server.e2b.base import (
    ACCESS,
    DAEMON_PORT,
    HOST_NAME,
    INTERPRETER_PORT,
    TRAFFIC,
    SandboxRoute,
    addressee,
)
from zeish_kernel.server.guard import NO_KEY, Caller

_OF_ONE_HOP = {
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "te",
    "trailer",
    "upgrade",
}
_NOT_FOR_GUESTS = {*_OF_ONE_HOP, "expect", "x-api-key", "e2b-sandbox-id", "e2b-sandbox-port"}
_NOT_FOR_GUESTS |= {ACCESS.lower(), TRAFFIC.lower()}
_PIECE = 1 << 16


class BadAnswer(SandboxException):
    status_code = 502


class ForAGuestsPort(Matcher):
    def match(self, request: HTTPServerRequest) -> dict[str, object] | None:
        return None if addressee(request)[1] in (DAEMON_PORT, INTERPRETER_PORT) else {}


class Port(SandboxRoute):
    label, tokens = "E2BPort", (TRAFFIC,)
    is_audited = False

    def authenticate(self) -> object:
        """A public sandbox's own host name is enough, as nobody can guess its id. Its visitors have their own share."""
        try:
            return super().authenticate()
        except AuthenticationException:
            hosts = self.service.tenants.active() if HOST_NAME.match(self.request.host_name) else []
            if not (host := next((one for one in hosts if one.is_public(self.sandbox_id)), None)):
                raise
        self.client = Caller(host.tenant, NO_KEY)
        return NO_KEY, self.sandbox_id

    def status_of(self, error: SandboxException) -> int:
        if isinstance(error, AuthenticationException):
            return 403
        return 502 if isinstance(error, NotFoundException) else super().status_of(error)

    def _head(self, upgrade: bool) -> h11.Request:
        request, holds_secret = self.request, self.service.credentials.holds_secret
        if holds_secret(unquote(request.uri or "")):
            raise InvalidArgumentException("The URL holds a key or a token", "send that in its header")
        headers = [
            (name, value)
            for name, value in request.headers.get_all()
            if name.lower() not in _NOT_FOR_GUESTS and not holds_secret(f"{name} {value}")
        ]
        headers += (
            [("Connection", "Upgrade"), ("Upgrade", "websocket")] if upgrade else [("Connection", "close")]
        )
        headers += [("Host", request.host)] * ("Host" not in request.headers)
        try:
            encoded = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
            return h11.Request(method=request.method or "", target=request.uri or "/", headers=encoded)
        except (h11.LocalProtocolError, UnicodeError) as error:
            raise InvalidArgumentException(f"The request can't be passed on ({error!s:.100}).") from None

    async def answer(self) -> None:
        upgrade = self.request.headers.get("Upgrade", "").lower() == "websocket"
        guest, head = h11.Connection(h11.CLIENT), self._head(upgrade)
        upgraded: asyncio.Future[IOStream] = asyncio.get_running_loop().create_future()
        operation = self.make(ops.ConnectPort, port=addressee(self.request)[1])
        operation.feed(self._upward(guest, head, upgraded))
        async with contextlib.aclosing(self.host.stream(operation)) as pieces:
            if await self._downward(guest, pieces):
                await self._switch(guest, pieces, upgraded)

    async def _upward(
        self, guest: h11.Connection, head: h11.Request, upgraded: asyncio.Future[IOStream]
    ) -> AsyncIterator[bytes]:
        """It doesn't end with the request, since servers take the end of their input for a client that has gone."""
        yield guest.send(head) or b""
        async for chunk in self.inflow.chunks():
            yield guest.send(h11.Data(chunk)) or b""
        if end := guest.send(h11.EndOfMessage()):
            yield end
        client = await upgraded
        with contextlib.suppress(StreamClosedError):
            while True:
                yield await client.read_bytes(_PIECE, partial=True)

    async def _downward(self, guest: h11.Connection, pieces: AsyncIterator[bytes]) -> bool:
        """Pass the answer on. Returns whether it switches to a WebSocket."""
        while True:
            try:
                event = guest.next_event()
            except h11.RemoteProtocolError as error:
                raise BadAnswer(
                    f"The server in the sandbox broke off, or doesn't speak HTTP ({error!s:.100})."
                ) from None
            if event is h11.NEED_DATA:
                guest.receive_data(await anext(pieces, b""))
            elif isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                self._agreed = event
                return True
            elif isinstance(event, h11.Response):
                self._begin(event)
                await self.flush()
            elif isinstance(event, h11.Data):
                self.write(bytes(event.data))
                await self.flush()
            elif not isinstance(event, h11.InformationalResponse):
                return False

    def _begin(self, response: h11.Response) -> None:
        headers = [(name.decode(), value.decode("latin-1")) for name, value in response.headers]
        dropped = {*_OF_ONE_HOP, "transfer-encoding"}
        if any(name == "transfer-encoding" for name, _ in headers):
            dropped.add("content-length")
        for name in list(self._headers):
            self.clear_header(name)
        try:
            for name, value in headers:
                if name not in dropped:
                    self.add_header(name, value)
        except ValueError:
            self.clear()
            raise BadAnswer("The server in the sandbox sent a header that HTTP doesn't allow.") from None
        self.set_status(response.status_code, responses.get(response.status_code, "Unknown"))

    async def _switch(
        self, guest: h11.Connection, pieces: AsyncIterator[bytes], upgraded: asyncio.Future[IOStream]
    ) -> None:
        lines = [b"HTTP/1.1 101 Switching Protocols", *(b": ".join(pair) for pair in self._agreed.headers)]
        self.set_status(101)
        client, work = self.detach(), asyncio.current_task()
        assert work
        self.conclude()
        client.set_nodelay(True)
        client.set_close_callback(work.cancel)  # type: ignore[arg-type]
        upgraded.set_result(client)
        with contextlib.closing(client), contextlib.suppress(SandboxException):  # the close is the answer
            await client.write(b"\r\n".join([*lines, b"", guest.trailing_data[0]]))
            while piece := await anext(pieces, b""):
                await client.write(piece)
