"""What is read from the host's pip and apt, and what of it a guest is told."""

import json
import os

import pytest

from zeish_kernel.images.debian import mirrors
from zeish_kernel.network import guest_setup, host_files, indexes, mirror

PEM = "-----BEGIN {0}-----\nQUJD\n-----END {0}-----\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(host_files, "pip", lambda: [tmp_path / "pip.conf"])
    monkeypatch.setattr(host_files, "APT", tmp_path)
    monkeypatch.setattr(mirrors, "APT_FOLDER", tmp_path)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    return tmp_path


def test_no_login_or_key_is_told_wherever_the_host_keeps_it(host):
    (host / "pip.conf").write_text(
        "[global]\nindex_url = https://me:secret%401@one.corp/simple\nproxy = http://me:secret2@proxy.corp\n"
        f"cert = {host}/ca.pem\n[install]\nextra-index-url =\n  https://two.corp/simple\n  https://open.corp/simple\n"
    )
    (host / "netrc").write_text("machine two.corp login me password secret3")
    (host / "sources.list").write_text("deb https://apt.corp/debian trixie main\n")
    (host / "auth.conf").write_text("machine apt.corp/debian\nlogin me\npassword secret4\n")
    (host / "ca.pem").write_text(PEM.format("PRIVATE KEY") + PEM.format("CERTIFICATE"))
    found = indexes.read()
    assert [index.login[1] for index in found.guarded] == ["secret@1", "secret3", "secret4"]
    order = guest_setup.order(found, proxied=True)
    assert "secret" not in json.dumps(order["files"] | order["mirrors"]) + repr(found)
    assert PEM.format("CERTIFICATE") in order["authorities"] and "PRIVATE KEY" not in order["authorities"]
    assert "13130/simple https://open.corp/simple" in order["files"]["/etc/xdg/pip/pip.conf"]
    assert order["mirrors"] == {"https://apt.corp/debian": "http://127.0.0.54:13131/debian"}


def test_the_digest_follows_the_hosts_files(host):
    (host / "pip.conf").write_text(
        f"[global]\nindex-url = http://localhost:3141/simple\ncert = {host}/ca.pem\n"
    )
    first, digest = guest_setup.read_host()
    assert guest_setup.on_loopback(first) == [("127.0.0.1", 3141)] and guest_setup.read_host() == (
        first,
        digest,
    )
    (host / "ca.pem").write_text(PEM.format("CERTIFICATE"))
    assert guest_setup.read_host()[1] != digest
    (host / "pip.conf").write_text("no section")
    assert guest_setup.on_loopback(guest_setup.read_host()[0]) == []


@pytest.mark.parametrize(
    ("target", "allowed"),
    [
        ("/repo/simple/tiny/", True),
        ("/files/a%2Bb.whl.metadata?x=1", True),
        ("/repo/simpler", False),
        ("/repo/simple/../../admin", False),
        ("/repo/simple/%2e%2e/admin", False),
        ("/repo/simple/%252e%252e/admin", False),
        ("/admin?x.whl", False),
        ("/admin#x.whl", False),
        ("/admin;x.whl", False),
        ("@other.example/x.whl", False),
    ],
)
def test_a_login_is_only_for_the_index_and_its_packages(target, allowed):
    assert mirror.may_fetch(indexes.Index("index-url", "https://one.corp/repo/simple/"), target) is allowed
