"""Reads a hostile client's request, and writes the heads and errors of HTTP/1."""

import asyncio
import base64
import contextlib
import re
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

import h11

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.proxy.streams import Client

Headers = list[tuple[str, str]]

MAX_HEAD = 1 << 16
_FIRST_LINE = re.compile(rb"([A-Z]{1,20} [!-~]+) (HTTP/1\.[01])")
# h11 would take a bare LF for a line's end, and needs quadratic time to refuse the others after many spaces.
_STRAY = re.compile(rb"[\0\n\v\f\r]")


class Refused(Exception):
    """The policy doesn't admit a request. The client is shown the message."""


@dataclass(frozen=True)
class Request:
    """A request's head."""

    method: str
    target: str
    version: str
    headers: Headers
    length: int | None
    """Of the body, or None if that is chunked."""


async def read_request(client: Client) -> Request:
    """Leaves the body unread. Raises ValueError for a head that two parsers might read differently."""
    data = bytearray()
    async with asyncio.timeout(patience(60)):
        searched = 0
        while (end := data.find(b"\r\n\r\n", searched, MAX_HEAD)) < 0:
            if len(data) >= MAX_HEAD or not (piece := await client.read()):
                raise ValueError("its head is cut short, or too long")
            searched = max(0, len(data) - 3)
            data += piece
    client.unread = bytes(data[end + 4 :])
    return _parse(*bytes(data[:end]).split(b"\r\n"))


def _parse(first: bytes, *lines: bytes) -> Request:
    if not (start := _FIRST_LINE.fullmatch(first)) or any(map(_STRAY.search, lines)):
        raise ValueError("it isn't HTTP/1")
    parser = h11.Connection(h11.SERVER)
    # Of HTTP/1.1 h11 demands a Host header, which clients leave out of CONNECT, and which is replaced anyway.
    parser.receive_data(b"\r\n".join([start[1] + b" HTTP/1.0", *lines, b"", b""]))
    try:
        event = parser.next_event()
    except h11.RemoteProtocolError as error:
        raise ValueError(str(error)) from None
    assert isinstance(event, h11.Request)
    # h11 mends folded lines and repeated lengths. No honest client sends either.
    sent = [line.partition(b":")[2].strip(b" \t").lower() for line in lines]
    if sent != [value.lower() for _, value in event.headers]:
        raise ValueError("a header is folded, or its length is repeated")
    named = dict(event.headers)
    chunked = b"transfer-encoding" in named
    if chunked and (b"content-length" in named or start[2] == b"HTTP/1.0"):
        raise ValueError("where its body ends is ambiguous")
    if (length := int(named.get(b"content-length", 0))) >= 10**18:
        raise ValueError("its body is too long")
    headers = [(name.decode(), value.decode("latin-1")) for name, value in event.headers.raw_items()]
    return Request(
        event.method.decode(), event.target.decode(), start[2].decode(), headers, None if chunked else length
    )


def basic(user: str, password: str) -> str:
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"


def head(first: str, headers: Headers) -> bytes:
    return "\r\n".join([first, *(f"{name}: {value}" for name, value in headers), "", ""]).encode("latin-1")


async def explain(client: Client, status: int, sentence: str) -> None:
    # Clients show the status line of a failed CONNECT, and nothing else.
    sentence = re.sub(r"[^ -~]", "?", sentence)
    headers = [
        ("Content-Type", "text/plain"),
        ("Content-Length", str(len(sentence))),
        ("Connection", "close"),
    ]
    await client.write(head(f"HTTP/1.1 {status} {sentence}", headers) + sentence.encode())


@contextlib.asynccontextmanager
async def explaining(client: Client) -> AsyncIterator[None]:
    """Turn a failure before any answer into an HTTP error."""
    try:
        yield
    except Refused as refusal:
        await explain(client, 403, str(refusal))
    except ValueError as error:
        await explain(client, 400, f"The host can't read this request: {error!s:.100}")
    except OSError as error:
        cause = "its name doesn't resolve" if isinstance(error, socket.gaierror) else type(error).__name__
        await explain(client, 502, f"The host can't reach that server: {cause}")
