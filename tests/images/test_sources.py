"""Bases from layouts, archives and a real registry, made by umoci, buildah and skopeo."""

import base64
import json
import shutil
import socket
import ssl
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import jwt
import pytest
from images.making import Files, entry, layer, layout, serving, tool

from zeish_kernel.base.progress import quiet
from zeish_kernel.errors import ImageError
from zeish_kernel.images.oci import sources

LOGIN = "ada:lovelace"
SETTINGS = ("--config.env=GREETING=a=b", "--config.workingdir=/srv", "--config.user=1000:100")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A layout with the tags `v1` and `arm`."""
    folder = tmp_path_factory.mktemp("made")
    lower = layer(folder / "0.tar", entry("old", b""), entry("file", b"amd64", uid=1000))
    layout(folder / "oci", lower, layer(folder / "1.tar", entry(".wh.old", b"")), config=SETTINGS)
    arm = layer(folder / "2.tar", entry("file", b"arm64"))
    return layout(folder / "oci", arm, tag="arm", config=["--architecture=arm64"])


@pytest.fixture
def load(empty_home, tmp_path):
    return lambda name: sources.load(empty_home, str(name), Path(tempfile.mkdtemp(dir=tmp_path)), quiet)


def assert_is_v1(base):
    assert [path for path, _ in base.tree.walk()] == ["file"]
    assert (base.tree.read("file"), base.tree.get("file").uid) == (b"amd64", 1000)
    assert (base.env["GREETING"], base.workdir, base.user) == ("a=b", "/srv", "1000:100")


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("oci:saved:v1", []),
        ("oci-archive:saved:v1", []),
        ("docker-archive:saved:app:v1", []),
        ("oci:saved:v1", ["--dest-compress-format=zstd"]),
    ],
)
def test_each_saved_form_loads(made, load, tmp_path, target, options):
    tool("skopeo", "copy", *options, f"oci:{made}:v1", target, cwd=tmp_path)
    assert ("zstd" in tool("skopeo", "inspect", "--raw", target, cwd=tmp_path)) == bool(options)
    assert_is_v1(load(tmp_path / "saved"))
    assert_is_v1(load(f"{target.partition(':')[0]}:{tmp_path}/saved:v1"))


def test_a_gzipped_docker_archive_loads(made, load, tmp_path):
    tool("skopeo", "copy", f"oci:{made}:v1", "docker-archive:saved.tar", cwd=tmp_path)
    tool("gzip", tmp_path / "saved.tar")
    assert_is_v1(load(tmp_path / "saved.tar.gz"))


@pytest.mark.parametrize(
    ("suffix", "why"),
    [
        ("", "choose one of 'arm', 'v1'"),
        (":v2", "no image tagged v2"),
        (":arm", "is for 'linux/arm64'"),
        ("/blobs", "no OCI layout"),
        ("/oci-layout", "not a valid tar"),
        ("/absent.tar", "There is no"),
    ],
)
def test_what_cant_be_a_base_says_why(made, load, suffix, why):
    with pytest.raises(ImageError, match=why):
        load(f"{made}{suffix}")


def test_every_blob_is_checked(made, load, tmp_path):
    tool("skopeo", "copy", f"oci:{made}:v1", "oci:copy:v1", cwd=tmp_path)
    blobs = list((tmp_path / "copy/blobs/sha256").iterdir())
    assert len(blobs) == 4
    for blob in blobs:
        good = blob.read_bytes()
        blob.write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
        with pytest.raises(ImageError, match=f"{blob.name[:12]} doesn't match"):
            load(tmp_path / "copy")
        blob.write_bytes(good)


def test_a_docker_archives_layers_are_checked(made, load, tmp_path):
    tool("skopeo", "copy", f"oci:{made}:v1", "docker-archive:saved", cwd=tmp_path)
    saved = tmp_path / "saved"
    saved.write_bytes(saved.read_bytes().replace(b"amd64\0", b"hacks\0"))
    with pytest.raises(ImageError, match="doesn't match its digest"):
        load(saved)


def test_a_layout_cant_link_to_a_host_file(made, load, tmp_path):
    shutil.copytree(made, tmp_path / "copy")
    (tmp_path / "copy/blobs").rename(tmp_path / "elsewhere")
    (tmp_path / "copy/blobs").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ImageError, match="lacks its file"):
        load(f"{tmp_path}/copy:v1")


class Tokens(Files):
    """The registry's token service, and the storage that it redirects downloads to."""

    def do_GET(self):
        if not self.path.startswith("/token"):
            return super().do_GET()
        known = self.headers["Authorization"] == f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        scopes = [scope.split(":") for scope in parse_qs(urlsplit(self.path).query).get("scope", [])]
        access = [
            {"type": kind, "name": name, "actions": actions.split(",")}
            for kind, name, actions in scopes
            if known or name.startswith("public/")
        ]
        folder = Path(self.directory)
        chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert((folder / "cert").read_text())).decode()]
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 300, "access": access}
        token = jwt.encode(claims, (folder / "key").read_text(), "RS256", {"x5c": chain})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"token": token}).encode())


@pytest.fixture(scope="module")
def registry(made, tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    request = ("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test")
    tool(*request, "-keyout", "key", "-out", "cert", cwd=folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    host = f"127.0.0.1:{port}"
    with serving(folder, Tokens) as helper, (folder / "log").open("w") as log:
        token = {
            "realm": f"{helper.url}/token",
            "service": "test",
            "issuer": "test",
            "rootcertbundle": "cert",
        }
        config = {
            "version": "0.1",
            "http": {"addr": host},
            "storage": {"filesystem": {"rootdirectory": str(folder)}},
            "auth": {"token": token},
            "middleware": {"storage": [{"name": "redirect", "options": {"baseurl": helper.url}}]},
        }
        (folder / "config").write_text(json.dumps(config))
        with subprocess.Popen(
            ["docker-registry", "serve", "config"], cwd=folder, stdout=log, stderr=log
        ) as server:
            try:
                while "listening on" not in (folder / "log").read_text():
                    assert server.poll() is None, (folder / "log").read_text()
                    time.sleep(0.05)
                push(made, folder, host)
                yield SimpleNamespace(host=host, storage=helper, folder=folder)
            finally:
                server.kill()


def push(made, folder, host):
    copy = ("skopeo", "copy", "--dest-tls-verify=false", f"--dest-creds={LOGIN}")
    tool(*copy, "--format=v2s2", f"oci:{made}:v1", f"docker://{host}/private/app:v1")
    buildah = (
        "buildah",
        "--root",
        folder / "r",
        "--runroot",
        folder / "rr",
        "--storage-driver=vfs",
        "manifest",
    )
    tool(*buildah, "create", "list")
    for tag, name in (("arm", "arm"), ("v1", "both")):
        tool(*buildah, "add", "list", f"oci:{made}:{tag}")
        tool(*buildah, "push", "--all", "--tls-verify=false", "list", f"docker://{host}/public/{name}")
    tool(*buildah, "push", "--all", "list", f"oci:{folder}/both:latest")


@pytest.fixture(autouse=True)
def no_logins(tmp_path, monkeypatch):
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)
    for variable in ("XDG_RUNTIME_DIR", "DOCKER_CONFIG"):
        monkeypatch.setenv(variable, str(tmp_path))


def test_a_pull_picks_our_platform_follows_redirects_and_caches(registry, load):
    def layers_served():
        registry.storage.paths.clear()
        assert_is_v1(load(f"{registry.host}/public/both"))
        return sum("/blobs/" in path for path in registry.storage.paths)

    assert layers_served() - layers_served() >= 2


def test_a_saved_index_gives_our_platform(registry, load):
    assert_is_v1(load(registry.folder / "both"))


def test_a_pull_by_digest(registry, load):
    name = f"{registry.host}/public/both"
    digest = json.loads(tool("skopeo", "inspect", "--tls-verify=false", f"docker://{name}"))["Digest"]
    assert_is_v1(load(f"docker://{name}:ignored@{digest}"))


def test_a_damaged_cache_is_fetched_again(registry, load, empty_home):
    load(f"{registry.host}/public/both")
    layers = [
        blob for blob in empty_home.path.glob("cache/layers/*/*") if blob.read_bytes()[:2] == b"\x1f\x8b"
    ]
    assert len(layers) == 2
    for blob in layers:
        blob.write_bytes(blob.read_bytes()[:-1] + b"!")
    assert_is_v1(load(f"{registry.host}/public/both"))


def test_a_private_image_needs_the_stored_login(registry, load, tmp_path):
    with pytest.raises(ImageError, match="skopeo login"):
        load(f"{registry.host}/private/app:v1")
    login = {"auth": base64.b64encode(LOGIN.encode()).decode()}
    (tmp_path / "config.json").write_text(json.dumps({"auths": {registry.host: login}}))
    assert_is_v1(load(f"{registry.host}/private/app:v1"))


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("public/arm", "built for linux/amd64"),
        ("public/both:v9", "name and tag"),
        ("Bad Name", "NAME\\[:TAG"),
    ],
)
def test_a_failed_pull_gives_the_cure(registry, load, name, cure):
    with pytest.raises(ImageError, match=cure):
        load(f"{registry.host}/{name}")


class Limited(Files):
    """It answers as Docker Hub does past its limit."""

    def do_GET(self):
        message = (
            "You have reached your unauthenticated pull rate limit. You may increase it by authenticating"
        )
        self.send_response(200 if self.path == "/v2/" else 429)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps({"errors": [{"code": "TOOMANYREQUESTS", "message": message}]}).encode())


def test_a_rate_limit_is_named_as_one(load, tmp_path):
    with serving(tmp_path, Limited) as server, pytest.raises(ImageError, match="limits pulls, so wait"):
        load(f"127.0.0.1:{server.server_port}/app")


def test_a_dockerfiles_base_gives_its_shell_and_is_never_a_path(registry, made, empty_home, tmp_path):
    def load(name):
        return sources.for_dockerfile(empty_home, name, Path(tempfile.mkdtemp(dir=tmp_path)), quiet)

    def buildah(*argv):
        return tool(
            "buildah", "--root", tmp_path / "r", "--runroot", tmp_path / "rr", "--storage-driver=vfs", *argv
        )

    (tmp_path / "config.json").write_text("{}")
    container = buildah("from", "scratch").strip()
    commit = ("commit", "--format=docker", "--tls-verify=false", f"--creds={LOGIN}", container)
    buildah("config", "--shell=/bin/bash -c", container)
    buildah(*commit, f"docker://{registry.host}/public/shell")
    assert load(f"{registry.host}/public/shell").shell == ("/bin/bash", "-c")
    buildah("config", "--onbuild=RUN true", container)
    buildah(*commit, f"docker://{registry.host}/public/triggers")
    with pytest.raises(ImageError, match="has ONBUILD steps"):
        load(f"{registry.host}/public/triggers")
    with pytest.raises(ImageError, match="invalid"):
        load(str(made))
