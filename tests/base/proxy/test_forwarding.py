"""The proxy against a hostile client. Every route ends at the test's own server, on loopback."""

import contextlib
import socket
import socketserver
import threading
import time
from ipaddress import ip_address

import pytest

from zeish_kernel.base.proxy.listening import MAX_CONNECTIONS, serving
from zeish_kernel.base.proxy.messages import MAX_HEAD, Refused
from zeish_kernel.base.proxy.routes import Route

OK = b"HTTP/1.1 200 OK\r\n\r\n"


class Recorder(socketserver.StreamRequestHandler):
    """Answers once the proxy has sent all that it ever will."""

    def handle(self):
        self.server.seen.append(self.rfile.read())
        with contextlib.suppress(OSError):
            self.wfile.write(OK)


class World:
    """`direct.test` is the server. `far.test` is behind it, as if it were the company's proxy."""

    def __init__(self, server, listener):
        self.seen = server.seen = []
        self.port = server.server_address[1]
        self.address = listener.getsockname()

    async def route(self, scheme, host, port):
        if (host, port) == ("direct.test", self.port):
            return Route([ip_address("127.0.0.1")])
        if host == "far.test":
            return Route([], f"http://me:secret@127.0.0.1:{self.port}")
        raise Refused("Not\r\nthere")

    def ask(self, request):
        with socket.create_connection(self.address, 30) as client:
            with contextlib.suppress(OSError):  # the proxy may refuse before it has heard everything
                client.sendall(request.replace(b"PORT", b"%d" % self.port))
                client.shutdown(socket.SHUT_WR)
            return client.recv(1 << 16)


@pytest.fixture
def world():
    with (
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Recorder) as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with serving(listener, (made := World(server, listener)).route):
                yield made
        finally:
            server.shutdown()


@pytest.mark.parametrize("place", [b"direct.test:PORT", b"far.test"])
@pytest.mark.parametrize(
    "rest",
    [
        b"HTTP/2.0\r\n\r\n",
        b"HTTP/1.1 x\r\n\r\n",
        b"HTTP/1.1\r\nA: cut short\r\n",
        b"HTTP/1.1\nA: b\r\n\r\n",
        b"HTTP/1.1\r\nA: b\nContent-Length: 5\r\n\r\n",
        b"HTTP/1.1\r\nA: b\rContent-Length: 5\r\n\r\n",
        b"HTTP/1.1\r\nA: b\r\n Content-Length: 5\r\n\r\n",
        b"HTTP/1.1\r\nA: b\0\r\n\r\n",
        b"HTTP/1.1\r\nno colon\r\n\r\n",
        b"HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n",
        b"HTTP/1.1\r\nContent-Length : 5\r\n\r\n",
        b"HTTP/1.1\r\nContent-Length: +5\r\n\r\n",
        b"HTTP/1.1\r\nContent-Length: 5, 5\r\n\r\n",
        b"HTTP/1.1\r\nContent-Length: 5\r\nContent-Length: 5\r\n\r\n",
        b"HTTP/1.1\r\nContent-Length: 0\r\nContent-Length: 5\r\n\r\n",
        b"HTTP/1.1\r\nContent-Length: 1000000000000000000\r\n\r\n",
        b"HTTP/1.1\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"HTTP/1.1\r\nTransfer-Encoding: identity, chunked\r\n\r\n",
        b"HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n",
        pytest.param(b"HTTP/1.1\r\nA: " + b"b" * MAX_HEAD + b"\r\n\r\n", id="a long header"),
        pytest.param(b"HTTP/1.1\r\n" + b"A: b\r\n" * MAX_HEAD, id="headers without end"),
    ],
)
def test_a_malformed_or_ambiguous_request_goes_nowhere(world, place, rest):
    assert world.ask(b"POST http://%s/ %s" % (place, rest)).startswith(b"HTTP/1.1 400 ")
    assert world.seen == []


@pytest.mark.parametrize(
    "first", [b"GET /", b"GET https://far.test/", b"GET http:///", b"CONNECT :1", b"CONNECT [:1"]
)
def test_a_target_must_name_a_server(world, first):
    assert world.ask(first + b" HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 400 ")


@pytest.mark.parametrize("end", [b"\0", b"\v", b"\f", b"\r"])
def test_a_header_of_spaces_does_not_hold_up_the_host(world, end):
    began = time.process_time()
    answer = world.ask(b"GET http://far.test/ HTTP/1.1\r\nA:" + b" " * 60_000 + end + b"\r\n\r\n")
    assert answer.startswith(b"HTTP/1.1 400 ") and time.process_time() - began < 1


@pytest.mark.parametrize("place", [b"direct.test:PORT", b"far.test"])
def test_only_one_request_passes_and_without_the_clients_routing_headers(world, place):
    headers = b"Host: other\r\nProxy-Authorization: other\r\nConnection: other\r\nContent-Length: 2"
    second = b"GET http://other/ HTTP/1.1\r\n\r\n"
    assert world.ask(b"POST http://%s/a?b HTTP/1.1\r\n%s\r\n\r\nab%s" % (place, headers, second)) == OK
    (seen,) = world.seen
    assert b"/a?b HTTP/1.1\r\n" in seen and seen.endswith(b"\r\n\r\nab") and b"other" not in seen
    assert (b"Basic bWU6c2VjcmV0" in seen) == (place == b"far.test")


def test_a_chunked_body_goes_to_a_server_but_not_to_the_companys_proxy(world):
    rest = b"/ HTTP/1.1\r\nTransfer-Encoding: Chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n"
    assert world.ask(b"POST http://far.test" + rest).startswith(b"HTTP/1.1 400 ")
    assert world.ask(b"POST http://direct.test:PORT" + rest) == OK
    (seen,) = world.seen
    assert seen.endswith(b"chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n")


def test_a_refusal_is_one_status_line(world):
    assert world.ask(b"CONNECT other.test:1 HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.1 403 Not??there\r\n")


def test_connections_are_bounded_and_their_places_come_back(world):
    with contextlib.ExitStack() as stack:
        held = [
            stack.enter_context(socket.create_connection(world.address, 30))
            for _ in range(MAX_CONNECTIONS + 1)
        ]
        assert held[-1].recv(1) == b""
        held[0].sendall(b"junk\r\n\r\n")
        with held[0].makefile("rb") as answer:
            assert answer.read().startswith(b"HTTP/1.1 400 ")
        held[1].sendall(b"junk\r\n\r\n")
        assert held[1].recv(100).startswith(b"HTTP/1.1 400 ")
        assert world.ask(b"GET http://far.test/ HTTP/1.1\r\n\r\n") == OK
