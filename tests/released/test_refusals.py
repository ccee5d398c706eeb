"""An earlier release's programs and today's refuse each other, with the cause and the cure. No machine starts."""

import re

import pytest
from notebook_kernel import NotebookKernel
from server.running import Server

from zeish_kernel import Sandbox, SandboxException
from zeish_kernel.base.version import VERSION
from zeish_kernel.cli import main

OLD = "0.1.0 or earlier"


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEISH_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def old_server(release):
    with Server(env=release.env, defaults=True) as server:
        assert server.http.get("/snapshots").is_success
        release.assert_ran_in(server.process.pid)
        yield server


def error_of_a_cell(code, folder, env):
    kernel = NotebookKernel(folder, None, {**code.env, **env}, {}, {})
    try:
        code.assert_ran_in(kernel.start().pid)
        return kernel.attempt("1").error
    finally:
        kernel.stop()


def test_a_home_is_refused_until_the_release_has_left_it(old_server, today, own_home, tmp_path, capsys):
    def contents():
        return {path: path.read_bytes() for path in own_home.rglob("*") if path.is_file()}

    before = contents()
    refusal = rf"Another version .*{own_home} \(process {old_server.process.pid}\): .*shut down"
    for command in (["gc"], ["check", "--repair"]):
        assert main(command) == 1 and re.search(refusal, capsys.readouterr().err)
    with pytest.raises(SandboxException, match=refusal):
        Sandbox.create()
    assert re.search(refusal, error_of_a_cell(today, tmp_path, {}))
    assert contents() == before and old_server.http.get("/snapshots").is_success
    old_server.kill()
    assert main(["check"]) == 0


def test_the_release_refuses_a_home_that_today_has_opened(release, tmp_path):
    release.zeish("gc", cwd=tmp_path, env={})
    assert main(["snapshots"]) == 0
    with pytest.raises(AssertionError, match=r"has format \d+: upgrade zeish-kernel"):
        release.zeish("gc", cwd=tmp_path, env={})


def test_todays_clients_ask_nothing_of_the_releases_server(old_server, today, tmp_path):
    refusal = f"The server has zeish-kernel {OLD}, and this client has {VERSION}: install the same version"
    with pytest.raises(SandboxException, match=refusal):
        Sandbox.create(**old_server.access)
    assert refusal in error_of_a_cell(today, tmp_path, old_server.env)
    metrics = old_server.http.get(f"{old_server.url}/metrics").text
    assert "ListSnapshots" in metrics and "CreateSandbox" not in metrics and "zeish_machines 0.0" in metrics


def test_todays_server_refuses_the_releases_kernel(release, today, tmp_path):
    with Server(env=today.env) as server:
        error = error_of_a_cell(release, tmp_path, server.env)
    assert f"The server has zeish-kernel {VERSION}, and this client has {OLD}: install the same" in error
