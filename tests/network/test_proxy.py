"""The proxy behind a company's own, which is a server on loopback that never connects onward."""

import asyncio
import socket
from functools import partial

import pytest

from zeish_kernel.base.proxy.forwarding import forward
from zeish_kernel.indexes.host import HostIndexes
from zeish_kernel.link import Reply
from zeish_kernel.network import proxy
from zeish_kernel.network.judge import Judge
from zeish_kernel.network.policy import Policy
from zeish_kernel.network.streams import GuestStream


class Script:
    """A channel on which a guest says these pieces."""

    def __init__(self, *pieces):
        self.pieces, self.heard = list(pieces), b""

    async def receive(self):
        return Reply({}, [self.pieces.pop(0) if self.pieces else b""])

    async def send(self, data, piece, ahead):
        self.heard += piece


@pytest.fixture
async def ask(monkeypatch):
    """Gives what the guest heard, and what the company's proxy did."""
    seen = []

    async def company(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 403 No\r\n\r\n" if b"banned" in head else b"HTTP/1.1 200 OK\r\n\r\n")
        seen.append(head + await reader.read())
        writer.close()

    def unresolved(*arguments):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    async def run(*pieces):
        channel, judge = Script(*pieces), Judge(Policy.parse(["*.example:443", "www.example:80"]))
        await forward(GuestStream(channel), partial(proxy.route, judge, host))
        return channel.heard, b"".join(seen)

    async with await asyncio.start_server(company, "127.0.0.1") as server:
        url = f"http://me:secret@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        host = HostIndexes((), (), (), {"http": url, "https": url})
        monkeypatch.setattr(socket, "getaddrinfo", unresolved)
        yield run


async def test_a_tunnel_carries_the_login_to_the_company_and_not_to_the_guest(ask):
    heard, seen = await ask(b"CONNECT a.example:443 HT", b"TP/1.1\r\n\r\nhello")
    assert heard == b"HTTP/1.1 200 OK\r\n\r\n"
    assert seen.startswith(b"CONNECT a.example:443 ") and seen.endswith(b"Basic bWU6c2VjcmV0\r\n\r\nhello")


async def test_a_second_request_never_reaches_the_company(ask):
    first = b"POST http://www.example/a HTTP/1.1\r\nHost: other\r\nContent-Length: 2\r\n\r\nab"
    _, seen = await ask(first + b"GET http://other/ HTTP/1.1\r\n\r\n")
    assert seen.endswith(b"\r\n\r\nab") and b"other" not in seen


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"CONNECT banned.example:443 HTTP/1.1\r\n\r\n", 502),
        (b"CONNECT a.example:22 HTTP/1.1\r\n\r\n", 403),
        (b"CONNECT other.test:443 HTTP/1.1\r\n\r\n", 403),
        (b"CONNECT 2130706433:443 HTTP/1.1\r\n\r\n", 403),
        (b"CONNECT a.example:99999 HTTP/1.1\r\n\r\n", 400),
        (b"GET /path HTTP/1.1\r\n\r\n", 400),
        (b"GET http://www.example/ HTTP/1.1\r\nA: b\nHost: other\r\n\r\n", 400),
        (b"POST http://www.example/ HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        pytest.param(b"\xff" * 70_000, 400, id="junk"),
    ],
)
async def test_what_is_not_admitted_or_not_http_gets_a_status(ask, request_, status):
    assert (await ask(request_))[0].startswith(b"HTTP/1.1 %d " % status)
