"""Makes a request that carries a secret of the host's: to the very address that was judged, under a verified name."""

from __future__ import annotations

import ssl
from collections.abc import AsyncIterator
from typing import Any

import httpx

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.proxy.messages import Headers
from zeish_kernel.base.proxy.routes import Route


class Onward:
    """It follows no redirect, and keeps its connection for the next request until `aclose`."""

    def __init__(self, route: Route, trust: ssl.SSLContext | bool, silence: float | None) -> None:
        """`silence` is how many seconds the server may say nothing."""
        self._addresses = [] if route.upstream else route.addresses
        self._transport = httpx.AsyncHTTPTransport(verify=trust, proxy=route.upstream, trust_env=False)
        self._timeout = httpx.Timeout(silence and patience(silence), connect=patience(10)).as_dict()

    async def send(
        self,
        method: str,
        url: str,
        headers: Headers,
        body: AsyncIterator[bytes] | None = None,
        target: str = "",
    ) -> httpx.Response:
        """Returns once the head has come. `target` is sent as it is, for the URL's path. Raises httpx's errors."""
        named = httpx.URL(url)
        fields = [
            (name.encode(), value.encode("latin-1")) for name, value in headers if name.lower() != "host"
        ]
        extensions: dict[str, Any] = {"timeout": self._timeout}
        if self._addresses:  # through a proxy, these would be taken for that one's
            extensions |= {"sni_hostname": named.raw_host.decode()} | (
                {"target": target.encode()} if target else {}
            )
        elif target:
            named = named.copy_with(raw_path=target.encode())
        stream = _Body(body) if body else httpx.ByteStream(b"")
        places = [named.copy_with(host=str(address)) for address in self._addresses] or [named]
        for place in places:
            request = httpx.Request(
                method,
                place,
                headers=[(b"Host", named.netloc), *fields],
                stream=stream,
                extensions=extensions,
            )
            try:
                response = await self._transport.handle_async_request(request)
                break
            except (httpx.ConnectError, httpx.ConnectTimeout):  # nothing has been sent
                if place is places[-1]:
                    raise
        response.request = request
        return response

    async def aclose(self) -> None:
        await self._transport.aclose()


class _Body(httpx.AsyncByteStream):
    def __init__(self, pieces: AsyncIterator[bytes]) -> None:
        self._pieces = pieces

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._pieces
