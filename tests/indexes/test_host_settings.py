"""What is read from the host's pip and apt, and what of it a guest is told."""

import json
import os

import pytest

from zeish_kernel.indexes import apt
from zeish_kernel.indexes import host as indexes
from zeish_kernel.indexes.index import Index
from zeish_kernel.network import guest_setup

PEM = "-----BEGIN {0}-----\nQUJD\n-----END {0}-----\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(indexes, "pip_files", lambda: [tmp_path / "pip.conf"])
    monkeypatch.setattr(apt, "FOLDER", tmp_path)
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
    order = guest_setup.order(found, "", proxied=True)
    assert "secret" not in json.dumps(order["files"] | order["mirrors"]) + repr(found)
    assert PEM.format("CERTIFICATE") in order["authorities"] and "PRIVATE KEY" not in order["authorities"]
    assert "13130/simple https://open.corp/simple" in order["files"]["/etc/xdg/pip/pip.conf"]
    assert order["mirrors"] == {"https://apt.corp/debian": "http://127.0.0.54:13131/debian"}


def test_nor_is_a_token_in_a_path_or_a_query(host):
    urls = "https://one.corp/secret/simple https://two.corp/simple?key=secret"
    (host / "pip.conf").write_text(f"[global]\nextra-index-url = {urls}")
    (host / "sources.list").write_text("deb https://apt.corp/secret4u/debian trixie main\n")
    order = guest_setup.order(indexes.read(), "", proxied=True)
    assert "secret" not in json.dumps(order["files"] | order["mirrors"])
    assert order["mirrors"] == {
        "http://apt.corp.invalid/hidden-1/debian": "http://127.0.0.54:13131/hidden-1/debian"
    }


def test_the_digest_follows_the_hosts_files(host):
    (host / "pip.conf").write_text(
        f"[global]\nindex-url = http://localhost:3141/simple\ncert = {host}/ca.pem\n"
    )
    first, own, digest = guest_setup.read_host(str)
    assert guest_setup.on_loopback(first) == [("127.0.0.1", 3141)] and guest_setup.read_host(str) == (
        first,
        own,
        digest,
    )
    (host / "ca.pem").write_text(PEM.format("CERTIFICATE"))
    assert guest_setup.read_host(str)[2] != digest
    (host / "pip.conf").write_text("no section")
    assert guest_setup.on_loopback(guest_setup.read_host(str)[0]) == []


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
    assert bool(Index("index-url", "https://one.corp/repo/simple/").real_url(target)) is allowed
