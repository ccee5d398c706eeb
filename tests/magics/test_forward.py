"""`%forward`, on a real machine."""

import asyncio
import os
import socket

import httpx
import psutil
import pytest
from forwarded import SERVER, Link


def test_a_link_carries_http_and_websockets_through_a_restore(kernel):
    link = Link(kernel)
    assert f"ssh -L {link.port}:127.0.0.1:{link.port} " in link.shown
    assert (link.ask().status_code, "Nothing listens on port 8501" in link.ask().text) == (502, True)
    kernel.run(f"{SERVER}\n%snapshot serving")
    kernel.run("word = 'second'")
    body = os.urandom(2 << 20)
    assert link.ask().text == "second None"
    assert link.ask("POST", content=body).content == link.ask("POST", content=iter([body])).content == body
    kernel.run("%restore serving")
    assert asyncio.run(link.echo("hello")) == "first hello"
    assert Link(kernel).url == link.url

    listening = [c.laddr for c in psutil.Process(kernel.pid).net_connections() if c.status == "LISTEN"]
    assert {address.ip for address in listening if address.port == int(link.port)} <= {"127.0.0.1", "::1"}
    for host in (f"localhost:{link.port}", f"127.0.0.1:{link.port}", f"x{link.host}"):
        refused = link.ask(host=host)
        assert refused.status_code == 403 and link.host not in refused.text
    with socket.create_connection(("127.0.0.1", link.port)) as raw:
        raw.sendall(
            f"GET / HTTP/1.1\r\nHost: {link.host}\r\n\r\nGET / HTTP/1.1\r\nHost: other\r\n\r\n".encode()
        )
        assert raw.makefile("rb").read().count(b"200 OK") == 1

    error = kernel.attempt("for port in range(1, 9):\n    %forward {port}").error
    assert "at most 8" in error and "%forward rm" in error
    kernel.run("%forward rm 8501")
    with pytest.raises(httpx.ConnectError):
        link.ask()
    for line in ("", "0", "70000", "web", "rm", "8501 8502"):
        assert "%forward PORT" in kernel.attempt(f"%forward {line}").error
