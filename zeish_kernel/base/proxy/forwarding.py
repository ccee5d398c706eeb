"""Answers a proxy's request: a tunnel or one plain exchange, directly or through the company's proxy."""

import asyncio
import contextlib
import re
from dataclasses import replace
from urllib.parse import unquote, urlsplit

from zeish_kernel.base.addresses import endpoint, show
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.proxy.messages import Headers, basic, explaining, head, read_request
from zeish_kernel.base.proxy.routes import Router
from zeish_kernel.base.proxy.streams import Client, Server, dial, join

_REPLACED = ("host", "connection", "proxy-connection", "proxy-authorization", "keep-alive")


async def forward(client: Client, router: Router) -> None:
    """Answer one request, since the next may be for another host."""
    server, opener, to_client, to_server = None, None, b"", b""
    async with explaining(client):
        request = await read_request(client)
        tunnel = request.method == "CONNECT"
        url = urlsplit(f"https://{request.target}" if tunnel else request.target)
        name, port = endpoint(url.geturl())
        if not name or not (tunnel or url.scheme == "http"):
            raise ValueError("a proxy takes CONNECT, or a whole http:// URL")
        addresses, upstream, answer, opens = await router(url.scheme, name, port)
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        if answer and not tunnel:
            return await answer(client, replace(request, target=target))
        place = show(name, port)
        if tunnel and opens:
            opener = opens
        elif tunnel:
            server = await (_tunnel(upstream, place) if upstream else dial(addresses, port))
            to_client = head("HTTP/1.1 200 OK", [])
        else:
            # The company's proxy would obey a second request, so only this one's own bytes may follow.
            if request.length is not None:
                client.allowance = request.length
            elif upstream:
                raise ValueError("through the company's proxy, a body needs one Content-Length")
            headers = [("Host", place if url.port else place.rpartition(":")[0]), ("Connection", "close")]
            headers += [item for item in request.headers if item[0].lower() not in _REPLACED]
            if upstream:
                target, headers = f"http://{place}{target}", headers + _login(upstream)
            to_server = head(f"{request.method} {target} {request.version}", headers)
            server = await (_dial_proxy(upstream) if upstream else dial(addresses, port))
    if opener:
        await client.write(head("HTTP/1.1 200 OK", []))
        await opener(client)
    elif server:
        await join(client, server, to_client=to_client, to_server=to_server)


def _login(upstream: str) -> Headers:
    url = urlsplit(upstream)
    login = basic(unquote(url.username or ""), unquote(url.password or ""))
    return [("Proxy-Authorization", login)] if url.username else []


async def _dial_proxy(upstream: str) -> Server:
    name = ""
    with contextlib.suppress(ValueError):  # whose message could quote the login
        name, port = endpoint(upstream)
    if not name or not upstream.startswith("http://"):
        raise ValueError("the host's own proxy must have a valid http:// URL")
    return await dial([name], port)


async def _tunnel(upstream: str, place: str) -> Server:
    """The client gets this connection only once it leads to `place`, and no longer to the proxy."""
    reader, writer = await _dial_proxy(upstream)
    try:
        writer.write(head(f"CONNECT {place} HTTP/1.1", [("Host", place), *_login(upstream)]))
        async with asyncio.timeout(patience(60)):
            with contextlib.suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                if re.match(rb"HTTP/1\.[01] 2", await reader.readuntil(b"\r\n\r\n")):
                    return reader, writer
        raise ConnectionRefusedError
    except BaseException:
        writer.close()
        raise
