"""Choosing a mirror and trusting what it serves. The mirror here is a small signed one on loopback."""

import hashlib
import lzma
import os
import tempfile

import pytest
from images.making import serving, tool

from zeish_kernel.base.progress import quiet
from zeish_kernel.errors import HostError, ImageError
from zeish_kernel.images import linux
from zeish_kernel.images.debian import mirrors
from zeish_kernel.images.debian.archive import Archive
from zeish_kernel.images.debian.index import Index
from zeish_kernel.images.debian.mirrors import Mirrors

DEB = b"the package"
INDEX = "main/binary-amd64/Packages.xz"


def stanza(name, version="1", **fields):
    fields |= {"Version": version, "Filename": f"{name}.deb", "SHA256": hashlib.sha256(DEB).hexdigest()}
    return f"Package: {name}\n" + "".join(f"{key}: {value}\n" for key, value in fields.items()) + "\n"


@pytest.fixture(scope="module")
def gpg():
    with tempfile.TemporaryDirectory() as folder:
        command = ("gpg", "--homedir", folder, "--batch", "--yes", "--passphrase", "")
        for key in ("archive", "stranger"):
            tool(*command, "--quick-generate-key", key, "ed25519")
        yield lambda *arguments, **options: tool(*command, *arguments, **options)
        tool("gpgconf", "--homedir", folder, "--kill", "gpg-agent")


@pytest.fixture
def mirror(tmp_path, gpg, monkeypatch):
    suite = tmp_path / "mirror/dists" / mirrors.SUITE
    (suite / INDEX).parent.mkdir(parents=True)
    (suite / INDEX).write_bytes(index := lzma.compress(stanza("hello").encode()))
    (tmp_path / "mirror/hello.deb").write_bytes(DEB)
    gpg("--output", tmp_path / "keyring.gpg", "--export", "archive")
    monkeypatch.setenv("ZEISH_DEBIAN_KEYRING", str(tmp_path / "keyring.gpg"))

    def sign(*keys, codename=mirrors.SUITE):
        text = f"Codename: {codename}\nSHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} {INDEX}\n"
        gpg(
            "--output",
            suite / "InRelease",
            *(f"--local-user={key}" for key in keys),
            "--clearsign",
            input=text,
        )

    sign("archive", "stranger")
    with serving(tmp_path / "mirror") as server:
        server.suite, server.sign = suite, sign
        yield server


def fetch(home, mirror):
    archive = Archive(home, Mirrors(mirror.url.replace("//", "//me:hunter2@")), quiet)
    return archive.download(archive.index().closure(["hello"]))[0]


def test_a_package_is_downloaded_once_and_again_if_its_copy_rots(empty_home, mirror):
    assert fetch(empty_home, mirror).read_bytes() == DEB
    fetch(empty_home, mirror).write_bytes(b"rot")
    assert mirror.paths.count("/hello.deb") == 1
    assert fetch(empty_home, mirror).read_bytes() == DEB


@pytest.mark.parametrize(
    ("file", "change", "why"),
    [
        ("../../hello.deb", lambda old: old + b"!", "doesn't match its checksum"),
        (INDEX, lambda old: lzma.compress(b""), "doesn't match its checksum"),
        ("InRelease", lambda old: old.replace(b"Codename", b"X: 1\nCodename"), "no valid signature"),
        ("InRelease", lambda old: b"Codename: trixie\n", "no valid signature"),
    ],
)
def test_a_changed_file_is_refused(empty_home, mirror, file, change, why):
    (mirror.suite / file).write_bytes(change((mirror.suite / file).read_bytes()))
    with pytest.raises(ImageError, match=why) as raised:
        fetch(empty_home, mirror)
    assert "hunter2" not in str(raised.value)


def test_another_release_is_refused(empty_home, mirror):
    mirror.sign("archive", codename="buster")
    with pytest.raises(ImageError, match="doesn't serve Debian"):
        fetch(empty_home, mirror)


def test_plain_http_is_not_trusted_without_a_known_key(empty_home, mirror):
    mirror.sign("stranger")
    with pytest.raises(ImageError, match="use an https mirror"):
        fetch(empty_home, mirror)


def test_the_closure_takes_the_newest_and_honours_alternatives():
    index = Index()
    index.add("main", stanza("app", Depends="lib (>= 1), gawk | mawk, mta") + stanza("lib", "1.9"))
    index.add("main", stanza("gawk") + stanza("mawk") + stanza("exim", Provides="mta"))
    index.add("security", stanza("lib", "1.10"))
    urls = {package.url for package in index.closure(["app", "mawk"])}
    assert urls == {"main/app.deb", "main/mawk.deb", "security/lib.deb", "main/exim.deb"}


def test_debians_archive_is_told_from_other_sources():
    one_line = """
deb [arch=amd64] https://vendor.test/apt bookworm main
deb https://browser.test/deb stable main
# deb http://commented.test/debian bookworm main
deb http://ubuntu.test/ubuntu noble main
"""
    stanzas = """Types: deb
URIs: http://off.test/debian
Suites: bookworm
Components: main
Enabled: no

Types: deb deb-src
URIs: http://mirror.test/debian/
Suites: bookworm bookworm-updates
Components: main contrib
"""
    security = "deb http://mirror.test/debian-security stable-security main"
    found = mirrors.from_sources([one_line, stanzas, security])
    assert found == Mirrors("http://mirror.test/debian", "http://mirror.test/debian-security")


def test_a_host_without_apt_uses_a_tools_default_or_is_asked(empty_home, tmp_path, monkeypatch):
    monkeypatch.delenv("ZEISH_DEBIAN_MIRROR", raising=False)
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setattr(mirrors, "APT_FOLDER", tmp_path)
    pattern = dict(mirrors.TOOL_DEFAULTS)["/usr/bin/debootstrap"]
    monkeypatch.setattr(mirrors, "TOOL_DEFAULTS", [(tmp_path / "debootstrap", pattern)])
    with pytest.raises(HostError, match="set ZEISH_DEBIAN_MIRROR"):
        mirrors.choose(empty_home, quiet)

    (tmp_path / "debootstrap").write_text('DEF_MIRROR="http://tool.test/debian"\n')
    assert mirrors.choose(empty_home, quiet).main == "http://tool.test/debian"
    monkeypatch.setenv("ZEISH_DEBIAN_MIRROR", "https://mine.test/d/")
    assert mirrors.choose(empty_home, quiet) == Mirrors("https://mine.test/d")


@pytest.mark.parametrize("name", ["Debian.info", "debian.info"])
def test_ubuntu_has_a_mirror_from_either_python_apt(tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("Suite: trixie\nBaseURI: https://tool.test/debian/\n")
    moved = [(tmp_path / os.path.basename(file), pattern) for file, pattern in mirrors.TOOL_DEFAULTS]
    monkeypatch.setattr(mirrors, "TOOL_DEFAULTS", moved)
    monkeypatch.setattr(mirrors, "APT_FOLDER", tmp_path)
    assert "https://tool.test/debian" in mirrors.configured()


def test_linux_is_an_elf_with_its_modules_in_load_order(home):
    found = linux.ensure(home)
    for file in (found.vmlinux, found.busybox, *found.modules):
        assert file.read_bytes()[:4] == b"\x7fELF"
    names = [module.stem for module in found.modules]
    assert names.index("failover") < names.index("net_failover") < names.index("virtio_net")
    assert names.index("vsock") < names.index("vmw_vsock_virtio_transport")
    assert (found.package_root / f"boot/config-{found.release}").exists()
