"""The host's side of a connection to a secret's host, with real clients and no machine."""

import asyncio
import contextlib
import ipaddress
import ssl
from types import SimpleNamespace

import aiohttp
import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keys.mock_api import KEY, LARGE, MockApi

from zeish_kernel.base import own_authority
from zeish_kernel.base.home import Home
from zeish_kernel.base.proxy.routes import Route
from zeish_kernel.base.proxy.streams import SocketClient
from zeish_kernel.network.secrets import exchanges
from zeish_kernel.network.secrets.swapping import Swap
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings
from zeish_kernel.settings.secrets import Site

NAME = "api.example"
(SECRET,) = Settings(secrets={"KEY": {"value": KEY, "hosts": [NAME]}}).secrets
PLACEHOLDER = SECRET.placeholder
FITTED = PLACEHOLDER.ljust(len(KEY), "-")[: len(KEY)]
BEARER = {"Authorization": f"Bearer {PLACEHOLDER}"}


@contextlib.asynccontextmanager
async def opened(folder, certified=NAME, site=NAME, **more):
    with MockApi(folder, certified) as api:
        secrets = {"KEY": {"value": KEY, "hosts": [f"{site}:{api.port}"]}}
        secrets |= {name: {**one, "hosts": [f"{one['hosts']}:{api.port}"]} for name, one in more.items()}
        runtime = Runtime(SimpleNamespace(home=Home(folder / "home")), Settings(secrets=secrets), folder)
        host = SimpleNamespace(authorities=api.ca.read_text)

        async def route(scheme, name, port):
            return Route([*map(ipaddress.ip_address, ("127.0.0.2", "127.0.0.1"))])

        async def serve(reader, writer):
            with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
                await exchanges.serve(
                    SocketClient(reader, writer), Site(site, api.port), runtime, host, route
                )

        trust = ssl.create_default_context(cadata=own_authority.certificate(runtime.authority()))
        trust.verify_flags |= ssl.VERIFY_X509_STRICT
        server = await asyncio.start_server(serve, "127.0.0.1")
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with httpx.AsyncClient(verify=trust, trust_env=False, timeout=30) as client:

            async def ask(path, method="GET", headers=BEARER, sni=NAME, **options):
                headers, extensions = {"Host": NAME, **headers}, {"sni_hostname": sni}
                return await client.request(
                    method, url + path, headers=headers, extensions=extensions, **options
                )

            yield SimpleNamespace(api=api, ask=ask, runtime=runtime, url=url, trust=trust)
        server.close()


async def test_the_value_goes_into_headers_and_nowhere_else(tmp_path):
    other = {"value": "another-value", "hosts": "other.example"}
    async with opened(tmp_path, OTHER=other) as way:
        foreign = way.runtime.settings.secrets[1].placeholder
        headers = {**BEARER, "X-Other": foreign}
        reply = await way.ask(f"/echo?key={PLACEHOLDER}", "POST", headers, content=PLACEHOLDER)
        seen = way.api.last
        assert (seen["authorization"], seen["x-other"]) == (f"Bearer {KEY}", foreign)
        assert seen["path"] == f"/echo?key={PLACEHOLDER}" and seen["host"] == way.api.host
        assert reply.json() == {"given": BEARER["Authorization"], "body": PLACEHOLDER}
        assert reply.headers["x-given"] == BEARER["Authorization"]
        assert list(way.runtime.secret_uses) == [f"KEY went to {way.api.host}"]
        reply = await way.ask("/echo", headers={}, auth=("me", PLACEHOLDER))
        assert reply.json()["given"] == f"{reply.request.headers['authorization']} me:{PLACEHOLDER}"
        assert (await way.ask("/who", headers={}, auth=("me", PLACEHOLDER))).status_code == 200
        assert (await way.ask("/who", headers={"X-Many": PLACEHOLDER * 17})).status_code == 400


async def test_no_shape_of_reply_brings_the_value_back(tmp_path):
    async with opened(tmp_path) as way:
        for path in ("/drip", "/gzip"):
            assert (await way.ask(path)).text == BEARER["Authorization"]
        large = await way.ask("/large")
        assert large.content == LARGE + f"Bearer {FITTED}".encode()
        assert large.headers["content-length"] == (await way.ask("/large", "HEAD")).headers["content-length"]
        assert (await way.ask("/other-coding")).status_code == 502
        assert (await way.ask("/next")).status_code == 204
        options = {
            "ssl": way.trust,
            "server_hostname": NAME,
            "headers": {"Host": NAME, **BEARER},
            "compress": 15,
        }
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{way.url}/socket", **options) as socket,
        ):
            await socket.send_str("hi")
            assert await socket.receive_str() == f"hi Bearer {FITTED}"


async def test_a_websockets_stalls_and_fragments_let_no_value_through(tmp_path):
    async with opened(tmp_path) as way:
        options = {"ssl": way.trust, "server_hostname": NAME, "headers": {"Host": NAME, **BEARER}}
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{way.url}/stalling-socket", autoping=False, **options) as socket,
        ):
            shown, heard = f"Bearer {FITTED}", [await socket.receive() for _ in range(4)]
            assert [(one.type.name, one.data) for one in heard] == [
                ("TEXT", shown),
                ("PING", shown.encode()),
                ("BINARY", shown.encode()),
                ("TEXT", f"é {KEY[:5]}"),
            ]
            await socket.send_str("done")
            last = await socket.receive()
            assert (last.type.name, last.data, last.extra) == ("CLOSE", 4000, shown)


async def test_bodies_of_any_framing_go_through_and_a_hang_up_cancels(tmp_path):
    async def pieces():
        yield LARGE
        yield LARGE

    async with opened(tmp_path) as way:
        assert (await way.ask("/length", "POST", content=pieces())).text == str(2 * len(LARGE))
        assert (await way.ask("/length", "PUT", {"Expect": "100-continue"}, content=LARGE)).text == str(
            len(LARGE)
        )
        with pytest.raises(httpx.ReadTimeout):
            await way.ask("/never", timeout=1)
        assert await asyncio.to_thread(way.api.cancelled.wait, 30)


async def test_a_request_that_names_another_host_is_refused(tmp_path):
    async with opened(tmp_path, site="*.api.example", certified="a.api.example") as way:
        with pytest.raises(httpx.ConnectError):
            await way.ask("/echo", sni="evil.example")
        for host in ("evil.example", "b.api.example", "a.api.example:1", "a.api.example@evil.example"):
            reply = await way.ask("/echo", headers={**BEARER, "Host": host}, sni="a.api.example")
            assert reply.status_code == 403
        port = int(way.url.rpartition(":")[2])
        for tls, line in ((True, "GET https://evil.example/"), (True, "CONNECT /"), (False, "GET /")):
            options = {"ssl": way.trust, "server_hostname": "a.api.example"} if tls else {}
            reader, writer = await asyncio.open_connection("127.0.0.1", port, **options)
            writer.write(f"{line} HTTP/1.1\r\nHost: a.api.example\r\nX: {PLACEHOLDER}\r\n\r\n".encode())
            assert b" 403 " in await reader.readline()
            writer.close()
        assert way.api.requests == [] and way.runtime.secret_uses == {}
        assert (
            await way.ask("/who", headers={**BEARER, "Host": "A.api.example"}, sni="a.api.example")
        ).is_success


async def test_a_server_with_anothers_certificate_gets_nothing(tmp_path):
    async with opened(tmp_path, certified="evil.example") as way:
        reply = await way.ask("/echo")
        assert reply.status_code == 502 and way.api.requests == [] and way.runtime.secret_uses == {}
        assert "certificate" in reply.text


async def test_a_redirect_is_the_guests_to_follow_and_a_rule_sets_its_header(tmp_path):
    rules = {
        "token": {"hosts": NAME, "header": "Authorization", "value": "Bearer from-a-rule"},
        "kind": {"hosts": NAME, "header": "Accept", "value": "text/plain"},
    }
    async with opened(tmp_path, **rules) as way:
        reply = await way.ask("/redirect?to=/echo")
        assert reply.status_code == 302 and len(way.api.requests) == 1
        reply = await way.ask("/echo", headers={"authorization": "mine"})
        assert way.api.last["authorization"] == "Bearer from-a-rule" and "from-a-rule" not in reply.text
        assert reply.headers["content-type"].startswith("text/plain")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([b"ab", b"a", b"abababab", b"abababab/c", b"/c", b"\n"])).map(b"".join),
    st.lists(st.integers(0, 80)),
)
def test_a_reply_is_the_same_however_it_is_cut(data, cuts):
    values = {"A": "abababab", "B": "abababab/c"}
    secrets = Settings(
        secrets={name: {"value": value, "hosts": [NAME]} for name, value in values.items()}
    ).secrets
    swap, ends = Swap(secrets), [0, *sorted(cuts), len(data) + 80]
    shown = b"".join(swap.piece(data[ends[n] : ends[n + 1]]) for n in range(len(ends) - 1))
    assert data[-1:] != b"\n" or shown.endswith(b"\n")
    shown += swap.piece(b"", last=True)
    assert shown == Swap(secrets).whole(data) and b"abababab" not in shown
    for secret in secrets:
        shown = shown.replace(secret.placeholder.encode(), secret.value.encode())
    assert shown == data
