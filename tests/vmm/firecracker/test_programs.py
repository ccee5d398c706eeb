"""Finding a Firecracker, and downloading one from a server on loopback."""

import hashlib
import io
import os
import shutil
import socketserver
import ssl
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import certifi
import pytest

from zeish_kernel.base import kvm
from zeish_kernel.base.progress import quiet
from zeish_kernel.errors import HostError
from zeish_kernel.vmm.firecracker import download, programs
from zeish_kernel.vmm.firecracker.download import Release
from zeish_kernel.vmm.firecracker.provider import PROVIDER

OPENSSL = shutil.which("openssl")
pytestmark = pytest.mark.usefixtures("on_path")


class Site(ThreadingHTTPServer):
    """Like GitHub, it redirects a release's address to the file's."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.archives: dict[str, bytes] = {}
        self.downloads = 0
        self.cut = False
        self.tls = None

    def get_request(self):
        connection, address = super().get_request()
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, address

    def publish(self, version: str, program: bytes, member: str = "") -> Release:
        release = Release(version, "", f"http://127.0.0.1:{self.server_port}")
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for name, content in (("../escaped", b"no"), (member or release.member, program)):
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        self.archives[f"/files/v{version}/firecracker-v{version}-x86_64.tgz"] = packed.getvalue()
        return replace(release, sha256=hashlib.sha256(packed.getvalue()).hexdigest())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith("/files"):
            self.send_response(302)
            self.send_header("Location", f"/files{self.path}")
            self.end_headers()
        elif archive := self.server.archives.get(self.path):
            self.server.downloads += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(archive)))
            self.end_headers()
            self.wfile.write(archive[:20] if self.server.cut else archive)
        else:
            self.send_error(404)


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Site() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files(home):
    return sorted(str(path.relative_to(home.path)) for path in home.path.rglob("*") if path.is_file())


@pytest.fixture
def find(empty_home, monkeypatch):
    def pinned(release):
        monkeypatch.setattr(download, "PINNED", release)
        return programs.pinned(empty_home, quiet)

    return pinned


def test_many_starts_download_once_and_keep_only_the_binary(empty_home, script, site, find):
    release = site.publish("1.17.0", script("1.17.0"))
    with ThreadPoolExecutor(4) as pool:
        (vmm,) = set(pool.map(lambda _: find(release), range(4)))

    assert vmm.version == "1.17.0"
    assert find(release) == vmm
    assert site.downloads == 1
    assert files(empty_home) == ["firecracker/1.17.0/firecracker", "firecracker/1.17.0/lock"]


def test_a_download_trusts_the_systems_authorities(script, site, find, tmp_path, monkeypatch):
    key, certificate = tmp_path / "private", tmp_path / "trusted/company.pem"
    certificate.parent.mkdir()
    request = [OPENSSL, "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=company"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(request, check=True, capture_output=True)
    site.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    site.tls.load_cert_chain(certificate, key)
    release = site.publish("1.17.0", script("1.17.0"))
    release = replace(release, site=release.site.replace("http:", "https:"))
    with pytest.raises(HostError, match="CERTIFICATE_VERIFY_FAILED"):
        find(release)

    # OpenSSL looks here for the system's folder. httpx by itself would heed only the other variable.
    subprocess.run([OPENSSL, "rehash", certificate.parent], check=True)
    monkeypatch.setenv("SSL_CERT_DIR", str(certificate.parent))
    monkeypatch.setenv("SSL_CERT_FILE", certifi.where())
    assert find(release).version == "1.17.0"


def test_a_download_goes_through_a_socks_proxy(script, site, find, monkeypatch):
    class Socks(socketserver.BaseRequestHandler):
        def handle(self):
            for answer in (b"\5\0", b"\5\0\0\1" + bytes(6)):
                heard.append(self.request.recv(99))
                self.request.sendall(answer)
            Handler(self.request, self.client_address, site)

    heard = []
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    release = site.publish("1.17.0", script("1.17.0"))
    monkeypatch.setenv("all_proxy", "socks4://user:hunter2@127.0.0.1:1")
    with pytest.raises(HostError, match="socks5 URL") as refusal:
        find(release)
    assert "hunter2" not in str(refusal.value)

    with socketserver.TCPServer(("127.0.0.1", 0), Socks) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{proxy.server_address[1]}")
        assert find(release).version == "1.17.0"
        proxy.shutdown()
    assert heard[1].endswith(site.server_port.to_bytes(2))


@pytest.mark.parametrize("fault", ["sha256", "404", "complete message", "larger", "holds no", "refused"])
def test_a_failed_download_says_why_and_leaves_nothing(empty_home, script, site, find, monkeypatch, fault):
    release = site.publish("1.17.0", script("1.17.0"), "other" if fault == "holds no" else "")
    site.cut = fault == "complete message"
    if fault == "sha256":
        release = replace(release, sha256="0" * 64)
    elif fault == "404":
        site.archives.clear()
    elif fault == "larger":
        monkeypatch.setattr(download, "MAX_ARCHIVE", 10)
    elif fault == "refused":
        site.shutdown()
        site.server_close()

    with pytest.raises(HostError, match=f"{fault}.*put `firecracker` on PATH"):
        find(release)
    assert files(empty_home) == ["firecracker/1.17.0/lock"]


def test_an_old_snapshot_finds_the_release_that_was_kept_for_it(empty_home, on_path, script, site, find):
    old = find(site.publish("1.15.1", script("1.15.1", "9.0.0")))
    new = find(site.publish("1.17.0", script("1.17.0")))
    on_path(b"not a program")

    assert programs.find_for(PROVIDER.downloads(empty_home), replace(old, program="/bin/false")) == old
    assert programs.find_for(PROVIDER.downloads(empty_home), new) == new
    assert (
        programs.find_for(PROVIDER.downloads(empty_home), replace(old, version="1.12.1", format="6.0.0"))
        is None
    )
    assert programs.find_for(PROVIDER.downloads(empty_home), replace(old, cpu="another")) is None


def test_a_cpus_name_follows_its_instructions_and_not_the_host_kernel(tmp_path, monkeypatch):
    def cpu_name(text):
        (tmp_path / "cpuinfo").write_text(text)
        return kvm.cpu_name()

    monkeypatch.setattr(kvm, "CPUINFO", tmp_path / "cpuinfo")
    cpuinfo = (
        "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Xeon  Gold\nflags\t\t: {}\n"
    )

    assert cpu_name(cpuinfo.format("fpu avx2 avx")) == "Xeon Gold (GenuineIntel family 6 model 85, avx, avx2)"
    assert cpu_name(cpuinfo.format("avx ibrs_enhanced")) == cpu_name(cpuinfo.format("avx"))
    assert cpu_name(cpuinfo.format("avx avx512f")) != cpu_name(cpuinfo.format("avx"))
