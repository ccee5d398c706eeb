"""Who may use E2B's routes, what a server in a sandbox gets to see, and what bad requests are told."""

import base64
import gzip
import json
import socket

import httpx
import pytest
from e2b_code_interpreter import Sandbox
from server.running import KEY, until
from tornado.httpclient import HTTPRequest
from tornado.websocket import websocket_connect

ACCESS, TRAFFIC = "X-Access-Token", "E2B-Traffic-Access-Token"
SITE = """
import asyncio, tornado.web, tornado.websocket

class Mirror(tornado.web.RequestHandler):
    def post(self):
        seen.append(self.request)
        self.set_status(418)
        self.write({"uri": self.request.uri, "size": len(self.request.body), "headers": dict(self.request.headers)})

class Shout(tornado.websocket.WebSocketHandler):
    def on_message(self, text):
        self.write_message(text.upper())

seen = []
tornado.web.Application([("/ws", Shout), (".*", Mirror)]).listen(8000, "127.0.0.1")
"""


@pytest.fixture(scope="module")
def boxes(server):
    options = {"api_key": KEY, "api_url": server.url, "sandbox_url": server.url}
    with Sandbox.create("default", timeout=1800, secure=False, **options) as box:
        (other,) = box.fork(timeout=1800)
        with other:
            assert not box.run_code(SITE).error
            yield box, other


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client:
        yield client


def tokens(box):
    return {ACCESS: box._envd_access_token, TRAFFIC: box.traffic_access_token}


def test_each_route_opens_only_with_its_own_token(boxes, http):
    box, other = boxes
    mine, theirs = tokens(box), tokens(other)
    offers = {
        "nothing": {},
        "key": {"X-API-Key": KEY, ACCESS: KEY, TRAFFIC: KEY, "Authorization": f"Bearer {KEY}"},
        "a clone's": theirs,
        "swapped": {ACCESS: mine[TRAFFIC], TRAFFIC: mine[ACCESS], "X-API-Key": mine[ACCESS]},
        "access": {ACCESS: mine[ACCESS]},
        "traffic": {TRAFFIC: mine[TRAFFIC]},
    }
    routes = [
        ("GET", "/health", 49983, {"access", "traffic"}),
        ("GET", "/files?path=/etc/passwd", 49983, {"access"}),
        ("POST", "/process.Process/List", 49983, {"access"}),
        ("POST", "/filesystem.Filesystem/Stat", 49983, {"access"}),
        ("POST", "/execute", 49999, {"access"}),
        ("GET", "/contexts", 49999, {"access", "traffic"}),
        ("POST", "/api/v1/health", 8000, {"traffic"}),
        ("GET", f"/sandboxes/{box.sandbox_id}", 49983, {"key"}),
        ("GET", "/v2/sandboxes", 49983, {"key"}),
    ]
    for method, path, port, opened_by in routes:
        by_headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": str(port)}
        for where in (by_headers, {"Host": f"{port}-{box.sandbox_id}.sandboxes.example"}):
            statuses = {
                name: http.request(method, path, headers={**where, **offer}, json={"code": "1"}).status_code
                for name, offer in offers.items()
            }
            assert {name for name in offers if statuses[name] not in (401, 403)} == opened_by, (
                path,
                statuses,
            )


def test_a_signed_url_opens_one_file_in_one_direction_until_it_expires(boxes, http):
    box, _ = boxes
    assert http.post(box.upload_url("/tmp/signed"), files={"file": (None, b"sent")}).is_success
    url = box.download_url("/tmp/signed", use_signature_expiration=600)
    assert http.get(url).content == b"sent"
    for changed in (url.replace("signed", "other"), url + "0", url + "&username=root"):
        assert http.get(changed).status_code == 401
    assert http.post(url, content=b"x").status_code == 401
    assert "expired" in http.get(box.download_url("/tmp/signed", use_signature_expiration=-5)).text


def test_no_key_or_token_reaches_a_server_in_the_sandbox(boxes, http, server):
    box, other = boxes
    host = {"Host": box.get_host(8000), **tokens(box)}
    assert host["Host"] == f"8000-{box.sandbox_id}.localhost:{http.base_url.port}"
    short_lived = server.http.post(f"/sandboxes/{box.sandbox_id}/token").json()["token"]
    hidden = {
        "X-API-Key": KEY,
        "Authorization": f"Bearer {short_lived}",
        "Cookie": f"t={other.traffic_access_token}",
    }
    answer = http.post(
        "/metrics?q=1", headers={**host, **hidden, "X-Mine": "yes"}, content=iter([b"x" * 10**6] * 3)
    )
    told = answer.json()
    assert (answer.status_code, told["uri"], told["size"]) == (418, "/metrics?q=1", 3 * 10**6)
    assert told["headers"]["X-Mine"] == "yes"
    assert not {name.lower() for name in (*hidden, ACCESS, TRAFFIC)} & {*map(str.lower, told["headers"])}
    assert http.post(f"/?t={box.traffic_access_token}", headers=host).status_code == 400

    before = box.run_code("len(seen)").text
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as both:
        first = f"POST / HTTP/1.1\r\nHost: {host['Host']}\r\n{TRAFFIC}: {host[TRAFFIC]}\r\nContent-Length: 0\r\n\r\n"
        second = f"GET /v2/sandboxes HTTP/1.1\r\nHost: x\r\nX-API-Key: {KEY}\r\nConnection: close\r\n\r\n"
        both.sendall((first + second).encode())
        assert b"sandboxID" in both.makefile("rb").read()
    assert box.run_code("len(seen) - 1").text == before

    closed = http.post("/", headers={**host, "Host": box.get_host(8001)})
    assert closed.status_code == 502 and "Nothing listens on port 8001" in closed.text


async def test_a_websocket_reaches_the_sandbox(boxes, server):
    box, _ = boxes
    headers = {"Host": box.get_host(8000), TRAFFIC: box.traffic_access_token}
    link = await websocket_connect(HTTPRequest(server.url.replace("http", "ws") + "/ws", headers=headers))
    for text in ("hello", "x" * 300_000):
        await link.write_message(text)
        assert await link.read_message() == text.upper()
    link.close()


def test_a_broken_upload_leaves_the_old_file(boxes, http):
    box, _ = boxes
    box.files.write("/tmp/old", "old")
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="x"\r\n\r\n' + b"new" * 1000
    for body, headers in [
        (gzip.compress(b"new" * 1000)[:-9], {"Content-Encoding": "gzip"}),
        (b"new", {"Content-Encoding": "gzip"}),
        (b"new", {"Content-Encoding": "br"}),
        (form, {"Content-Type": "multipart/form-data; boundary=b"}),
        (b"new", {"Content-Type": "multipart/form-data; boundary=b"}),
        (
            b'--b\r\nContent-Disposition: form-data; name="x"\r\n\r\nnew\r\n--b--',
            {"Content-Type": "multipart/form-data; boundary=b"},
        ),
        (b"new", {"X-Metadata-Big": "x" * 4080}),
    ]:
        answer = http.post(
            "/files?path=/tmp/old",
            content=body,
            headers={"Host": box.get_host(49983), **tokens(box), **headers},
        )
        assert answer.status_code == 400, answer.text
    assert box.files.read("/tmp/old") == "old"
    until(lambda: not [one for one in box.files.list("/tmp") if one.name.startswith(".zeish")])


def test_requests_of_the_wrong_shape_are_told_so(boxes, http):
    box, _ = boxes
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "X-API-Key": KEY, **tokens(box)}
    names = ("code", "cwd", "path", "process", "input", "timeout", "templateID", "count", "allowOut", "name")
    bodies = [
        b"[",
        b"[1]",
        b"\xff",
        *(json.dumps(dict.fromkeys(names, odd)).encode() for odd in ([1], {"a": []})),
    ]
    paths = [
        "/execute",
        "/contexts",
        "/process.Process/SendInput",
        "/filesystem.Filesystem/Stat",
        "/v2/sandboxes",
    ]
    paths += [f"/sandboxes/{box.sandbox_id}/{what}" for what in ("timeout", "fork", "snapshots")]
    for path in paths:
        for body in bodies:
            answer = http.post(path, content=body, headers={**headers, "Content-Type": "application/json"})
            assert answer.status_code == 400 and answer.json()["message"], (path, body, answer.text)
    streamed = {**headers, "Content-Type": "application/connect+json"}
    streamed["Authorization"] = "Basic " + base64.b64encode(b"nobody-here:").decode()
    start = b'{"process": {"cmd": "true"}}'
    for body in (b"", b"\0\0\0\0\x09{}", b"\0\xff\xff\xff\xff", len(start).to_bytes(5) + start):
        last = http.post("/process.Process/Start", content=body, headers=streamed).content
        assert last[0] == 2 and json.loads(last[5:])["error"]["code"] == "invalid_argument"
    assert http.get("/api/v1/health", headers={"Host": "01-gpu.lab.example"}).is_success
    assert "newer client" in http.post("/templates/old/builds/1", headers=headers).text
