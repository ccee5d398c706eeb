"""Serves one connection of a guest to a secret's host, a request at a time."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import h11
import httpcore
import httpx

from zeish_kernel.base import authorities
from zeish_kernel.base.addresses import show
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.proxy.messages import MAX_HEAD, Headers, Refused, explain, explaining
from zeish_kernel.base.proxy.onward import Onward
from zeish_kernel.base.proxy.routes import Router
from zeish_kernel.base.proxy.streams import PIECE, Client
from zeish_kernel.base.race import first
from zeish_kernel.indexes.host import HostIndexes
from zeish_kernel.network.secrets.swapping import Swap
from zeish_kernel.network.secrets.tls import TlsClient
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings.secrets import LOOPBACK, Site

_HANDSHAKE = b"\x16"
_IDLE_SECONDS = 60
_GATHERED = 1 << 20
"""A reply of a known length up to this is read whole, so that its length can change."""
# A reply must come as it can be read: with no compression, also within a WebSocket.
_NOT_ASKED = (
    "accept-encoding",
    "te",
    "expect",
    "sec-websocket-extensions",
    "proxy-connection",
    "http2-settings",
)
_NOT_ANSWERED = (b"transfer-encoding", b"keep-alive", b"alt-svc", b"trailer")
_DECODED = ("identity", "gzip", "deflate")


async def serve(guest: Client, site: Site, runtime: Runtime, host: HostIndexes, router: Router) -> None:
    """`site` is what the guest has connected to."""

    def name_for(asked: str | None) -> str | None:
        name = (asked or site.name).lower().removesuffix(".")
        return name if site.has(name) else None

    guest.unread = await guest.read()
    client: Client = guest
    if guest.unread.startswith(_HANDSHAKE):
        client = TlsClient(guest, await asyncio.to_thread(runtime.authority), name_for)
    elif site.name not in LOOPBACK:
        return await explain(guest, 403, "A secret's host is reached over TLS: use https://")
    connection = _Connection(client, site, runtime, host, router)
    try:
        while await connection.exchange():
            pass
        await client.write(b"")
    except (httpx.HTTPError, h11.ProtocolError):
        pass  # the guest finds its reply cut short
    finally:
        await connection.close()


class _Connection:
    def __init__(
        self, client: Client, site: Site, runtime: Runtime, host: HostIndexes, router: Router
    ) -> None:
        self._client, self._site, self._runtime = client, site, runtime
        self._host, self._router = host, router
        self._http = h11.Connection(h11.SERVER, MAX_HEAD)
        self._onward: Onward | None = None
        self._has_sent_all = asyncio.Event()

    async def _next(self) -> Any:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._client.read())
        except h11.RemoteProtocolError as error:
            raise ValueError(str(error)) from None
        return event

    async def _send(self, event: Any) -> None:
        if data := self._http.send(event):
            await self._client.write(data)

    async def exchange(self) -> bool:
        """Returns whether another may follow."""
        response = None
        async with explaining(self._client):
            try:
                request = await asyncio.wait_for(self._next(), patience(_IDLE_SECONDS))
            except TimeoutError:
                return False
            if not isinstance(request, h11.Request):
                return False
            name = self._name_of(request)
            secrets = [one for one in self._runtime.settings.secrets if one.goes_to(name, self._site.port)]
            swap = Swap(secrets)
            response = await self._unless_gone(self._ask(request, name, swap))
        if not response:
            return False
        async with contextlib.aclosing(response):
            if response.status_code == httpx.codes.SWITCHING_PROTOCOLS:
                await self._switch(response, swap)
            else:
                await self._unless_gone(self._answer(response, swap, has_body=request.method != b"HEAD"))
        if goes_on := self._http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self._http.start_next_cycle()
            self._has_sent_all.clear()
        return goes_on

    def _name_of(self, request: h11.Request) -> str:
        """The host that this connection leads to. A request that names another is refused."""
        site, client = self._site, self._client
        reached = Site(client.name, site.port) if isinstance(client, TlsClient) else site
        name, _, port = dict(request.headers).get(b"host", b"").decode("latin-1").lower().partition(":")
        if not reached.has(name := name.removesuffix(".")) or port not in ("", str(site.port)):
            raise Refused(f"This connection leads to {reached}, and the request's Host names another")
        if request.method == b"CONNECT" or not request.target.startswith(b"/"):
            raise Refused("A request to a secret's host names only a path")
        return name

    async def _unless_gone(self, work: Awaitable[Any]) -> Any:
        """A guest that hangs up cancels its request, which a server may charge for."""

        async def gone() -> None:
            await self._has_sent_all.wait()
            with contextlib.suppress(OSError):
                while len(self._http.trailing_data[0]) < MAX_HEAD:
                    if not (piece := await self._client.read()):
                        return
                    self._http.receive_data(piece)
                await asyncio.Event().wait()

        working = asyncio.ensure_future(work)
        return None if await first(working, gone()) else working.result()

    async def _body(self) -> AsyncIterator[bytes]:
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self._next(), h11.Data):
            yield bytes(event.data)
        self._has_sent_all.set()

    async def _ask(self, request: h11.Request, name: str, swap: Swap) -> httpx.Response | None:
        scheme, place = (
            "https" if isinstance(self._client, TlsClient) else "http",
            show(name, self._site.port),
        )
        given = [(key.decode(), value.decode("latin-1")) for key, value in request.headers.raw_items()]
        named = dict(request.headers)
        if b"transfer-encoding" in named and b"content-length" in named:
            raise ValueError("where its body ends is ambiguous")
        dropped = (
            _NOT_ASKED if named.get(b"upgrade", b"").lower() == b"websocket" else (*_NOT_ASKED, "upgrade")
        )
        headers: Headers = swap.outward([pair for pair in given if pair[0].lower() not in dropped])
        if not self._onward:
            trust = await asyncio.to_thread(lambda: authorities.context(self._host.authorities()))
            self._onward = Onward(await self._router(scheme, name, self._site.port), trust, None)

        async def body() -> AsyncIterator[bytes]:
            self._runtime.note_use(swap.used, place)  # the head has just left
            async for piece in self._body():
                yield piece

        headers.append(("Accept-Encoding", "identity"))
        try:
            return await self._onward.send(
                request.method.decode(), f"{scheme}://{place}", headers, body(), request.target.decode()
            )
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            # Any other error may quote a header.
            cause = str(error) if isinstance(error, httpx.ConnectError) else type(error).__name__
            await explain(self._client, 502, f"The host can't reach {place}: {cause:.160}")
            return None

    @staticmethod
    def _head(response: httpx.Response, swap: Swap, *without: bytes) -> dict[str, Any]:
        kept = (pair for pair in response.headers.raw if pair[0].lower() not in (*_NOT_ANSWERED, *without))
        return {
            "status_code": response.status_code,
            "reason": swap.whole(response.extensions.get("reason_phrase", b"")),
            "headers": [(swap.whole(name), swap.whole(value)) for name, value in kept],
        }

    async def _answer(self, response: httpx.Response, swap: Swap, *, has_body: bool) -> None:
        has_body &= response.status_code not in (httpx.codes.NO_CONTENT, httpx.codes.NOT_MODIFIED)
        codings = response.headers.get_list("content-encoding", split_commas=True) if has_body else []
        if codings[1:] or any(coding.lower() not in _DECODED for coding in codings):
            return await explain(self._client, 502, "The host can't read the compression of this reply")
        is_sized = "content-length" in response.headers and "transfer-encoding" not in response.headers
        is_sized &= not codings
        head = self._head(
            response, swap, *[b"content-encoding"] * bool(codings), *[b"content-length"] * (not is_sized)
        )
        if has_body and is_sized and int(response.headers["content-length"]) <= _GATHERED:
            data, head = swap.whole(await response.aread()), self._head(response, swap, b"content-length")
            head["headers"].append((b"Content-Length", b"%d" % len(data)))
            await self._send(h11.Response(**head))
            await self._send_data(data)
        else:
            await self._send(h11.Response(**head))
            async for piece in response.aiter_bytes():
                await self._send_data(swap.piece(piece, same_length=is_sized))
            await self._send_data(swap.piece(b"", last=True, same_length=is_sized))
        await self._send(h11.EndOfMessage())

    async def _send_data(self, data: bytes) -> None:
        for start in range(0, len(data), PIECE):
            await self._send(h11.Data(data[start : start + PIECE]))

    async def _switch(self, response: httpx.Response, swap: Swap) -> None:
        from zeish_kernel.network.secrets.websocket import Inbound

        await self._send(h11.InformationalResponse(**self._head(response, swap)))
        server, client, inbound = response.extensions["network_stream"], self._client, Inbound(swap)
        client.unread = self._http.trailing_data[0]

        async def outward() -> None:
            while piece := await client.read():
                await server.write(piece)

        async def inward() -> None:
            while piece := await server.read(PIECE):
                for frame in inbound.frames(piece):
                    await client.write(frame)

        with contextlib.suppress(OSError, httpcore.NetworkError):  # either side may hang up at any time
            await first(outward(), inward())

    async def close(self) -> None:
        if self._onward:
            await self._onward.aclose()
