"""Finding a Firecracker, and downloading one from a server on loopback."""

import hashlib
import io
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from zeish_kernel.base.progress import quiet
from zeish_kernel.errors import HostError
from zeish_kernel.vmm.firecracker import download
from zeish_kernel.vmm.firecracker.download import PINNED, Release
from zeish_kernel.vmm.firecracker.programs import cpu_name, find, find_for

pytestmark = pytest.mark.usefixtures("on_path")


class Site(ThreadingHTTPServer):
    """Like GitHub, it redirects a release's address to the file's."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.archives: dict[str, bytes] = {}
        self.downloads = 0
        self.cut = False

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


def test_path_comes_first(empty_home, on_path, script, site):
    program = on_path(script("1.15.1", "9.0.0"))
    vmm = find(empty_home, quiet, download=True, release=site.publish("1.17.0", script("1.17.0")))

    assert (vmm.name, vmm.version, vmm.format, vmm.program) == (
        "firecracker",
        "1.15.1",
        "9.0.0",
        str(program),
    )
    assert site.downloads == 0


def test_many_starts_download_once_and_keep_only_the_binary(empty_home, script, site):
    release = site.publish("1.17.0", script("1.17.0"))
    with ThreadPoolExecutor(4) as pool:
        (vmm,) = set(pool.map(lambda _: find(empty_home, quiet, download=True, release=release), range(4)))

    assert vmm.version == "1.17.0"
    assert find(empty_home, quiet, download=False, release=release) == vmm
    assert site.downloads == 1
    assert files(empty_home) == ["firecracker/1.17.0/firecracker", "firecracker/1.17.0/lock"]


@pytest.mark.parametrize(
    ("version", "cause"), [("1.16.0", "vsock dead"), ("1.7.0", "older"), ("x", "version")]
)
def test_an_unusable_one_on_path_gives_way_to_the_download(empty_home, on_path, script, site, version, cause):
    on_path(script(version))
    release = site.publish("1.17.0", script("1.17.0"))
    with pytest.raises(HostError, match=f"{cause}.*isn't downloaded"):
        find(empty_home, quiet, download=False, release=release)

    steps = []
    assert find(empty_home, steps.append, download=True, release=release).version == "1.17.0"
    assert cause in steps[0]


def test_without_one_the_error_says_where_to_get_it(empty_home):
    with pytest.raises(HostError, match=f"isn't on PATH.*{PINNED.url}"):
        find(empty_home, quiet, download=False)


@pytest.mark.parametrize("fault", ["sha256", "404", "complete message", "larger", "holds no", "refused"])
def test_a_failed_download_says_why_and_leaves_nothing(empty_home, script, site, monkeypatch, fault):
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
        find(empty_home, quiet, download=True, release=release)
    assert files(empty_home) == ["firecracker/1.17.0/lock"]


def test_an_old_snapshot_finds_the_release_that_was_kept_for_it(empty_home, on_path, script, site):
    old = find(empty_home, quiet, download=True, release=site.publish("1.15.1", script("1.15.1", "9.0.0")))
    new = find(empty_home, quiet, download=True, release=site.publish("1.17.0", script("1.17.0")))
    on_path(b"not a program")

    assert find_for(empty_home, replace(old, program="/bin/false")) == old
    assert find_for(empty_home, new) == new
    assert find_for(empty_home, replace(old, version="1.12.1", format="6.0.0")) is None
    assert find_for(empty_home, replace(old, cpu="another")) is None


def test_a_cpus_name_follows_its_instructions_and_not_the_host_kernel():
    cpuinfo = (
        "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Xeon  Gold\nflags\t\t: {}\n"
    )

    assert cpu_name(cpuinfo.format("fpu avx2 avx")) == "Xeon Gold (GenuineIntel family 6 model 85, avx, avx2)"
    assert cpu_name(cpuinfo.format("avx ibrs_enhanced")) == cpu_name(cpuinfo.format("avx"))
    assert cpu_name(cpuinfo.format("avx avx512f")) != cpu_name(cpuinfo.format("avx"))
