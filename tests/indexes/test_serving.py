"""An index with a token in its address serves a build, which never sees the token. The servers are the test's own."""

import json
import random
import socket
from urllib.parse import urljoin, urlsplit

import httpx
import pytest
from images.making import Files, serving

from zeish_kernel.base.progress import quiet
from zeish_kernel.images.build.proxy import Proxy
from zeish_kernel.indexes.host import HostIndexes
from zeish_kernel.indexes.index import Index

TOKEN = "tK3n-0f_the+Host42"


class Guarded(Files):
    """It wants the token, and repeats it in every way that it can."""

    def do_GET(self):
        path, here = self.path, f"http://{self.headers['Host']}"
        top = path.partition("/simple")[0]
        query = "?" * ("?" in path) + urlsplit(path).query
        links = [f"{here}{top}/files/a.whl{query}", f"{top}/files/a.whl{query}", f"../../files/a.whl{query}"]
        kind, body = "text/html", "".join(f'<a href="{link}">{path}</a>' for link in links)
        if "json" in self.headers.get("Accept", ""):
            kind, body = "application/json", json.dumps(links).replace("/", "\\/")
        if ".whl" in path:
            kind, body = "application/zip", "the wheel"
        moved = "moved" in path
        self.send_response(
            404 if TOKEN not in path else 302 if moved else 206 if self.headers["Range"] else 200
        )
        self.send_header("Location", here + path.replace("moved", "tiny"))
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.mark.parametrize(
    "address", [f"/{TOKEN}/team/simple", f"/t/{TOKEN}/simple/", f"/team/simple?key={TOKEN}"]
)
def test_every_link_works_and_none_has_the_token(tmp_path, address):
    with serving(tmp_path, Guarded) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        host = HostIndexes((Index("index-url", server.url + address),), (), (), {})
        (index,) = host.pip_options()["index-url"]
        proxy = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with Proxy(host, quiet).serve(listener), httpx.Client(proxy=proxy, follow_redirects=True) as client:
            moved = f"{index.rstrip('/')}/moved/"
            page, listed = client.get(moved), client.get(moved, headers={"Accept": "application/json"})
            assert [client.get(urljoin(str(page.url), link)).text for link in listed.json()] == [
                "the wheel"
            ] * 3
            part = client.get(page.url, headers={"Range": "bytes=9-20"})
            assert (page.status_code, part.status_code) == (200, 502)
            assert client.get(urljoin(index, "/admin")).status_code == 403
    seen = [
        index,
        repr(host),
        *(f"{each.headers} {each.text}" for each in (*page.history, page, listed, part)),
    ]
    assert TOKEN not in "".join(seen)


class Elsewhere(Files):
    """It keeps its files in another folder, and on another server that wants the token too."""

    def do_GET(self):
        self.server.paths.append(self.headers["Authorization"])
        self.send_response(307 if self.path == "/moved.whl" else 200)
        self.send_header("Location", f"/downloads/17?next=%2F{TOKEN}%2F")
        self.send_header("Content-Type", "text/html" if self.path.endswith("/a/") else "application/zip")
        self.end_headers()
        self.wfile.write(self.server.page.encode() if self.path.endswith("/a/") else b"\xff")


def test_a_link_or_a_redirect_that_leads_elsewhere_is_followed_for_the_client(tmp_path):
    with (
        serving(tmp_path, Elsewhere) as server,
        serving(tmp_path, Elsewhere) as other,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        server.page = f"{server.url}/moved.whl {other.url}/{TOKEN}/a.whl?x=1&amp;y=2"
        index = Index("index-url", f"{server.url}/{TOKEN}/simple", ("me", "secret"))
        host = HostIndexes((index, Index("files", other.url)), (), (), {})
        proxy = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with Proxy(host, quiet).serve(listener), httpx.Client(proxy=proxy, follow_redirects=True) as client:
            links = client.get(f"{host.address(index)}/a/").text.split()
            got = [client.get(link) for link in (*links, f"{links[1]}.metadata")]
    assert [each.content for each in got] == [b"\xff"] * 3 and TOKEN not in str([each.url for each in got])
    assert other.paths == [None, f"/{TOKEN}/a.whl?x=1&y=2", None, f"/{TOKEN}/a.whl.metadata?x=1&y=2"]


def test_an_image_reaches_a_debian_mirror_with_a_token_by_the_name_that_it_records(tmp_path):
    with serving(tmp_path, Guarded) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        index = Index("apt", f"{server.url}/{TOKEN}/debian")
        with Proxy(HostIndexes((index,), (), (), {}), quiet).serve(listener):
            got = httpx.get(f"{index.recorded}/a.whl", proxy=f"http://127.0.0.1:{listener.getsockname()[1]}")
    assert got.text == "the wheel" and TOKEN not in index.recorded


@pytest.mark.parametrize("seed", range(20))
def test_any_address_comes_back_from_its_disguise(seed):
    draw = random.Random(seed)
    token = "".join(draw.choices("abcXYZ019_-", k=draw.randint(12, 40))) + "Q7"
    parts = [*draw.sample(["api", "pypi", "t", "team-a", "v1", "simple"], draw.randint(0, 4)), token]
    draw.shuffle(parts)
    index = Index(draw.choice(["index-url", "apt", "conda"]), f"https://one.corp/{'/'.join(parts)}")
    shown = index.disguise(f"{index.url}/a.zip", "")
    assert token not in shown and index.real_url(shown) == f"{index.url}/a.zip"
