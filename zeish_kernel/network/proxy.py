"""The HTTP(S) proxy that a guest reaches over the link. It needs no tap, and judges each request's host."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import re
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from zeish_kernel.base.deadlines import patience
from zeish_kernel.images.build.proxy import endpoint
from zeish_kernel.network.indexes import HostIndexes
from zeish_kernel.network.judge import Judge, Refused, show
from zeish_kernel.network.policy import Address
from zeish_kernel.network.streams import GuestStream, Server, dial, join

_MAX_HEAD = 1 << 16
_HOP = ("connection", "proxy-connection", "proxy-authorization", "keep-alive")
_REQUEST = re.compile(r"([A-Z]{1,20}) ([!-~]+) HTTP/1\.[01]")
_HEADER = re.compile(r"([!-9;-~]+):[ \t]*([^\r\n\0]*)")


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: list[tuple[str, str]]


async def read_request(guest: GuestStream) -> Request:
    data = b""
    async with asyncio.timeout(patience(60)):
        while b"\r\n\r\n" not in data:
            if len(data) > _MAX_HEAD or not (piece := await guest.read()):
                raise ValueError("its head is cut short, or too long")
            data += piece
    head, _, guest.unread = data.partition(b"\r\n\r\n")
    first, *lines = head.decode("latin-1").split("\r\n")
    request, headers = _REQUEST.fullmatch(first), [_HEADER.fullmatch(line) for line in lines]
    if not request or not all(headers):
        raise ValueError("it isn't HTTP/1")
    return Request(request[1], request[2], [(found[1], found[2]) for found in headers if found])


def head(first: str, headers: list[tuple[str, str]]) -> bytes:
    return "\r\n".join([first, *(f"{name}: {value}" for name, value in headers), "", ""]).encode("latin-1")


async def explain(guest: GuestStream, status: int, sentence: str) -> None:
    # Clients show the status line of a failed CONNECT, and nothing else.
    sentence = re.sub(r"[^ -~]", "?", sentence)
    headers = [
        ("Content-Type", "text/plain"),
        ("Content-Length", str(len(sentence))),
        ("Connection", "close"),
    ]
    await guest.write(head(f"HTTP/1.1 {status} {sentence}", headers) + sentence.encode())


@contextlib.asynccontextmanager
async def explaining(guest: GuestStream) -> AsyncIterator[None]:
    """Turn a failure before any answer into an HTTP error."""
    try:
        yield
    except Refused as refusal:
        await explain(guest, 403, f"The `network` setting doesn't admit {refusal}")
    except ValueError as error:
        await explain(guest, 400, f"The host can't read this request: {error!s:.100}")
    except OSError as error:
        cause = "its name doesn't resolve" if isinstance(error, socket.gaierror) else type(error).__name__
        await explain(guest, 502, f"The host can't reach that server: {cause}")


async def route(judge: Judge, host: HostIndexes, url: str) -> tuple[list[Address], str | None]:
    """The admitted addresses of a URL, and the company's proxy if that leads there."""
    name, port = endpoint(url)
    name = name.removesuffix(".")
    upstream = host.proxy_for(urlsplit(url).scheme, name, port)
    try:
        addresses = await judge.admit(name, port)
    except socket.gaierror:
        if not upstream:
            raise
        # Behind such a proxy, outside names often don't resolve here. Then only the name can be judged.
        policy = judge.policy
        listed = any(entry.names(name) and entry.port in (None, port) for entry in policy.entries)
        if not (listed or (name, port) in policy.indexes or (policy.internet and "." in name)):
            raise judge.refuse(show(name, port)) from None
        return [], upstream
    return addresses, None if addresses[0].is_loopback else upstream


async def serve(guest: GuestStream, judge: Judge, host: HostIndexes) -> None:
    """Answer one request, since the next may be for another host."""
    server, to_guest, to_server = None, b"", b""
    async with explaining(guest):
        request = await read_request(guest)
        tunnel = request.method == "CONNECT"
        url = urlsplit(f"https://{request.target}" if tunnel else request.target)
        if not tunnel and url.scheme != "http":
            raise ValueError("a proxy takes CONNECT, or a whole http:// URL")
        addresses, upstream = await route(judge, host, url.geturl())
        name, port = endpoint(url.geturl())
        place, path = show(name, port), (url.path or "/") + (f"?{url.query}" if url.query else "")
        headers = [("Host", place if url.port else place.rpartition(":")[0]), ("Connection", "close")]
        headers += [item for item in request.headers if item[0].lower() not in (*_HOP, "host")]
        if tunnel:
            server = await (_tunnel(upstream, place) if upstream else dial(addresses, port))
            to_guest = head("HTTP/1.1 200 OK", [])
        elif upstream:
            # The company's proxy would obey a second request, so only this one's own bytes may follow.
            guest.allowance = _length(request)
            to_server = head(f"{request.method} http://{place}{path} HTTP/1.1", headers + _login(upstream))
            server = await _dial_proxy(upstream)
        else:
            to_server = head(f"{request.method} {path} HTTP/1.1", headers)
            server = await dial(addresses, port)
    if server:
        await join(guest, server, to_guest=to_guest, to_server=to_server)


def _length(request: Request) -> int:
    lengths = [value for name, value in request.headers if name.lower() == "content-length"] or ["0"]
    chunked = any(name.lower() == "transfer-encoding" for name, _ in request.headers)
    if chunked or len(lengths) > 1 or not re.fullmatch(r"[0-9]{1,18}", lengths[0]):
        raise ValueError("through the company's proxy, a body needs one Content-Length")
    return int(lengths[0])


def _login(upstream: str) -> list[tuple[str, str]]:
    url = urlsplit(upstream)
    login = base64.b64encode(unquote(f"{url.username}:{url.password or ''}").encode()).decode()
    return [("Proxy-Authorization", f"Basic {login}")] if url.username else []


async def _dial_proxy(upstream: str) -> Server:
    name = ""
    with contextlib.suppress(ValueError):  # whose message could quote the login
        name, port = endpoint(upstream)
    if not name or not upstream.startswith("http://"):
        raise ValueError("the host's own proxy must have a valid http:// URL")
    return await dial([name], port)


async def _tunnel(upstream: str, place: str) -> Server:
    """The guest gets this connection only once it leads to `place`, and no longer to the proxy."""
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
