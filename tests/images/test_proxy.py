"""The proxy that build steps use. Every server here is the test's own."""

import contextlib
import socket
from ipaddress import ip_address

import httpx
import pytest
from images.making import serving

from zeish_kernel.base.addresses import is_public
from zeish_kernel.base.proxy.messages import Refused
from zeish_kernel.images.build.proxy import Proxy
from zeish_kernel.indexes import host


@pytest.fixture(autouse=True)
def no_host_proxy(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@contextlib.contextmanager
def proxied(mirror, notes):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Proxy(host.read([("conda", mirror.url)]), notes.append).serve(listener),
    ):
        yield listener.getsockname()


def test_a_mirror_is_reached_and_its_neighbour_is_not(tmp_path):
    (tmp_path / "file").write_bytes(content := bytes(range(256)) * 4096)
    notes = []
    with (
        serving(tmp_path) as mirror,
        serving(tmp_path) as other,
        proxied(mirror, notes) as (host, port),
        httpx.Client(proxy=f"http://{host}:{port}") as client,
    ):
        assert client.get(f"{mirror.url}/file?a=1").content == content
        assert client.get(f"{other.url}/file").status_code == 403
        with pytest.raises(httpx.ProxyError, match="403"):
            client.get(other.url.replace("http", "https"))
    assert (mirror.paths, other.paths) == (["/file?a=1"], [])
    assert f"port {other.server_port}" in notes[0]


def test_a_tunnel_carries_bytes_and_ends_with_the_step(tmp_path):
    with serving(tmp_path) as mirror, contextlib.ExitStack() as stack:
        with proxied(mirror, []) as address:
            used, idle = (stack.enter_context(socket.create_connection(address, 10)) for _ in range(2))
            for tunnel in (used, idle):
                tunnel.sendall(f"CONNECT 127.0.0.1:{mirror.server_port} HTTP/1.1\r\n\r\n".encode())
                assert tunnel.recv(100).startswith(b"HTTP/1.1 200")
            used.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert used.recv(100).startswith(b"HTTP/1.0 200")
        assert idle.recv(100) == b""


def test_the_hosts_own_proxy_is_used(tmp_path, monkeypatch):
    with serving(tmp_path) as mirror, serving(tmp_path) as company:
        monkeypatch.setenv("http_proxy", company.url)
        with proxied(mirror, []) as (address, port):
            httpx.get(f"{mirror.url}/file", proxy=f"http://{address}:{port}")
    assert (mirror.paths, company.paths) == ([], [f"{mirror.url}/file"])


@pytest.mark.parametrize(
    "address",
    [
        *map(
            ip_address,
            ["127.0.0.1", "0.0.0.0", "10.1.2.3", "::1", "fe80::1", "::ffff:10.1.2.3", "64:ff9b::a01:203"],
        )
    ],
)
def test_private_addresses_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    ("found", "routed"),
    [
        (["192.31.196.1"], ["192.31.196.1"]),
        (["64:ff9b::192.31.196.1", "192.31.196.1"], ["192.31.196.1"]),
        (["64:ff9b::10.1.2.3"], None),
        (["192.31.196.1", "10.1.2.3"], None),
    ],
)
async def test_every_address_of_a_name_must_be_public(monkeypatch, found, routed):
    """Only the policy is asked, so nothing is connected to."""
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (ip, 80)) for ip in found])
    asking = Proxy(host.read(), print).route("http", "a.example", 80)
    if routed:
        assert [str(ip) for ip in (await asking).addresses] == routed
    else:
        with pytest.raises(Refused, match="neither public"):
            await asking
