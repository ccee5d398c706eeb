"""Pulling a tenant's base, from registries on loopback."""

import base64
import hashlib
import json
from http.server import BaseHTTPRequestHandler

import pytest
from e2b import Template
from e2b_code_interpreter import Sandbox
from images.making import entry, layer, layout, serving
from server.running import Server

from zeish_kernel.api.exceptions import InvalidArgumentException, NotEnoughSpaceException, TemplateException
from zeish_kernel.images import catalog
from zeish_kernel.images.oci import files, manifests
from zeish_kernel.sandboxes.templates.log import Log
from zeish_kernel.sandboxes.templates.plan import Reference
from zeish_kernel.sandboxes.templates.records import Build
from zeish_kernel.sandboxes.templates.registry import Place, Pull

LOGIN = "ada", "secret"


class Registry(BaseHTTPRequestHandler):
    """Serves a layout as Docker Hub would: behind a token, with an index, and with its blobs on another server."""

    def __init__(self, *arguments, directory):
        self.folder = directory
        super().__init__(*arguments)

    def log_message(self, *arguments):
        pass

    def send(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        given, last = self.headers.get("Authorization"), self.path.rpartition("/")[2]
        self.server.paths.append((self.path, given))
        if self.path.startswith("/token"):
            is_right = given == f"Basic {base64.b64encode(':'.join(LOGIN).encode()).decode()}"
            self.send(200 if is_right else 401, b'{"token": "pass"}')
        elif self.path.startswith("/v2/") and given != "Bearer pass":
            self.send(401, WWW_Authenticate=f'Bearer realm="{self.server.url}/token",service="test"')
        elif "/blobs/" in self.path:
            self.send(307, Location=f"{self.server.blobs.url}/{last}")
        elif last.startswith("sha256:"):
            self.send(200, (self.folder / files.blob_name(last)).read_bytes())
        else:
            (image,) = json.loads((self.folder / "index.json").read_bytes())["manifests"]
            arm = {"digest": "sha256:absent", "platform": {"os": "linux", "architecture": "arm64"}}
            ours = {**image, "platform": {"os": "linux", "architecture": "amd64"}}
            self.send(200, json.dumps({"manifests": [arm, ours]}).encode())


@pytest.fixture
def registry(tmp_path):
    with serving(tmp_path / "oci", Registry) as server, serving(tmp_path / "oci", Registry) as server.blobs:
        server.network = tuple(f"localhost:{one.server_port}" for one in (server, server.blobs))
        server.image = f"{server.network[0]}/team/app:v1"
        yield server


@pytest.fixture
def pull(tenant, registry, tmp_path):
    layout(tmp_path / "oci", layer(tmp_path / "one.tar", entry("file", b"x")), config=["--config.env=A=b"])

    async def pull(network=registry.network, login=LOGIN, most=1 << 20):
        log = Log(Build("id", [], 1, 1, 1))
        await Pull(tenant, network, Reference(registry.image, login), log).into(tmp_path / "pulled", most)
        return manifests.read(files.in_folder(tmp_path / "pulled"), None)

    return pull


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("ubuntu:22.04", ("docker.io", "library/ubuntu", "22.04")),
        ("index.docker.io/oven/bun", ("docker.io", "oven/bun", "latest")),
        ("registry.example:8443/a/b:C_1", ("registry.example:8443", "a/b", "C_1")),
        (f"localhost/a:v1@sha256:{'0' * 64}", ("localhost", "a", f"sha256:{'0' * 64}")),
    ],
)
def test_references(text, place):
    assert Place.of(text) == place


@pytest.mark.parametrize(
    "text", ["./layout", "/layout", "~/a.tar", "oci:/a", "a/../b", "a?b", "a@b/c", "a\n", ""]
)
def test_what_is_no_reference(text):
    with pytest.raises(InvalidArgumentException, match="no image in a registry"):
        Place.of(text)


async def test_the_login_gets_a_token_that_follows_no_redirect(pull, registry):
    assert (await pull()).env == {"A": "b"}
    assert [given for _, given in registry.blobs.paths] == [None, None]


async def test_the_network_setting_judges_the_registry_and_each_redirect(pull, registry):
    with pytest.raises(TemplateException, match="doesn't admit localhost"):
        await pull(("internet",))
    assert not registry.paths
    with pytest.raises(TemplateException, match=rf"doesn't admit 127\.0\.0\.1:{registry.blobs.server_port}"):
        await pull(registry.network[:1])
    assert not registry.blobs.paths


async def test_the_operators_logins_arent_used(pull, registry, tmp_path, monkeypatch):
    login = {"auth": base64.b64encode(":".join(LOGIN).encode()).decode()}
    (tmp_path / "auth.json").write_text(json.dumps({"auths": {registry.network[0]: login}}))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    with pytest.raises(TemplateException, match="answered 401"):
        await pull(login=None)


async def test_no_more_is_fetched_than_there_is_room_for_or_than_was_announced(pull, registry, tmp_path):
    with pytest.raises(NotEnoughSpaceException):
        await pull(most=100)
    assert not registry.blobs.paths
    packed = (await pull()).layers[0].packed.file
    (
        tmp_path / "oci" / files.blob_name(f"sha256:{hashlib.sha256(packed.read_bytes()).hexdigest()}")
    ).write_bytes(bytes(10_000))
    with pytest.raises(NotEnoughSpaceException, match="A layer"):
        await pull()


@pytest.mark.vm
@pytest.mark.full
def test_a_pulled_base_runs_and_goes_with_its_last_template(
    template, home, slim, registry, tmp_path, monkeypatch
):
    layout(tmp_path / "oci", slim, config=["--config.env=GREETING=hello"])
    before = catalog.files(home), catalog.listing(home)
    with Server("--network", ",".join(registry.network)) as server:
        for name, value in server.e2b_env.items():
            monkeypatch.setenv(name, value)
        lines = []
        pulled = Template().from_image(registry.image, *LOGIN).run_cmd("echo $GREETING > said")
        Template.build(pulled, "pulled", on_build_logs=lambda line: lines.append(line.message))
        assert any("doesn't admit" in line or "403" in line for line in lines)  # apt has no way out
        asked = len(registry.paths)
        Template.build(pulled.run_cmd("whoami >> said"), "pulled")
        assert len(registry.paths) == asked and catalog.listing(home) == before[1]
        with Sandbox.create("pulled") as box:
            assert box.run_code("open('said').read().split()").text == "['hello', 'user']"
        assert len(catalog.files(home)) == len(before[0]) + 1
        assert Template.delete("pulled")
    assert catalog.files(home) == before[0]
