"""Choosing a mirror and trusting what it serves. The mirror here is a small signed one on loopback."""

import hashlib
import lzma
import os
import shutil
import tempfile

import pytest
from images.making import serving, tool

from zeish_kernel.base.progress import quiet
from zeish_kernel.errors import HostError, ImageError
from zeish_kernel.images import linux
from zeish_kernel.images.debian import mirrors
from zeish_kernel.images.debian.archive import Archive
from zeish_kernel.images.debian.index import Index
from zeish_kernel.indexes import apt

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
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEISH_DEBIAN_MIRROR", mirror.url.replace("//", "//me:hunter2@"))
        archive = Archive(home, quiet)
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


def test_a_strangers_signature_is_refused(empty_home, mirror):
    mirror.sign("stranger")
    with pytest.raises(ImageError, match="no valid signature"):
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
    found = mirrors.from_sources(each for text in (one_line, stanzas, security) for each in apt.parse(text))
    assert [each.main for each in found] == [
        "http://mirror.test/debian",
        "https://vendor.test/apt",
        "https://browser.test/deb",
    ]
    assert found[0].security == ("http://mirror.test/debian-security",)


@pytest.fixture
def ubuntu(tmp_path, monkeypatch):
    """A host with no Debian among its sources, and no skopeo."""
    monkeypatch.delenv("ZEISH_DEBIAN_MIRROR", raising=False)
    monkeypatch.setattr(mirrors, "_from_debians_image", lambda home, progress: [])
    monkeypatch.setattr(apt, "FOLDER", tmp_path)
    monkeypatch.setattr(apt, "TOOL_DEFAULTS", [])


def test_vendors_are_passed_over_for_the_archive_that_debian_signed(empty_home, mirror, ubuntu, tmp_path):
    mirror.sign("stranger")
    shutil.copytree(tmp_path / "mirror/dists", tmp_path / "mirror/vendor/debian/dists")
    mirror.sign("archive")
    lines = [f"deb {mirror.url}/{folder} stable main\n" for folder in ("empty/debian", "vendor/debian", "")]
    (tmp_path / "sources.list").write_text("".join(lines[:2]))
    with pytest.raises(
        HostError, match=r"empty/debian.*404.*vendor/debian.*no valid signature.*ZEISH_DEBIAN_MIRROR"
    ):
        Archive(empty_home, quiet).index()
    (tmp_path / "sources.list").write_text("".join(lines))
    (archive := Archive(empty_home, quiet)).index()
    assert archive.suites == [(mirror.url, mirrors.SUITE)]


def test_a_tools_default_comes_after_a_vendor_and_the_variable_stands_alone(
    empty_home, ubuntu, tmp_path, monkeypatch
):
    monkeypatch.setattr(apt, "tool_default", lambda: "http://tool.test/debian")
    (tmp_path / "sources.list").write_text("deb https://vendor.test/debian stable main")
    found = [each.main for each in mirrors.candidates(empty_home, quiet)]
    assert found == ["https://vendor.test/debian", "http://tool.test/debian"]
    monkeypatch.setenv("ZEISH_DEBIAN_MIRROR", "https://mine.test/d/")
    assert list(mirrors.candidates(empty_home, quiet)) == [mirrors.Candidate("https://mine.test/d")]


@pytest.mark.parametrize("name", ["Debian.info", "debian.info"])
def test_ubuntu_has_a_mirror_from_either_python_apt(tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("Suite: trixie\nBaseURI: https://tool.test/debian/\n")
    moved = [(tmp_path / os.path.basename(file), pattern) for file, pattern in apt.TOOL_DEFAULTS]
    monkeypatch.setattr(apt, "TOOL_DEFAULTS", moved)
    monkeypatch.setattr(apt, "FOLDER", tmp_path)
    assert "https://tool.test/debian" in apt.urls()


def test_linux_is_an_elf_with_its_modules_in_load_order(home):
    found = linux.ensure(home)
    for file in (found.vmlinux, found.busybox, *found.modules):
        assert file.read_bytes()[:4] == b"\x7fELF"
    names = [module.stem for module in found.modules]
    assert names.index("failover") < names.index("net_failover") < names.index("virtio_net")
    assert names.index("vsock") < names.index("vmw_vsock_virtio_transport")
    assert (found.package_root / f"boot/config-{found.release}").exists()
