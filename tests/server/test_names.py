"""Several servers on one home."""

import os
import subprocess

import pytest
from server.running import KEY, ZEISH, Server

from zeish_kernel import Sandbox, SandboxNotFoundException, TemplateException, cli

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")


def listed(server, kind):
    items = server.http.get(f"/{kind}?limit=1000").json()["items"]
    return {item.get("sandbox_id") or item["snapshot_id"] for item in items}


def test_a_second_server_of_one_name_is_refused(tmp_path):
    env = {"ZEISH_HOME": str(tmp_path)}
    with Server(env=env, defaults=True) as first, Server("--name", "other", env=env):
        env = {**os.environ, **env, "ZEISH_API_KEY": f"another-{KEY}"}
        done = subprocess.run([*ZEISH, "serve", "--port", "0"], env=env, capture_output=True, text=True)
        assert done.returncode == 1 and f"(process {first.process.pid})" in done.stderr
        assert "another --name" in done.stderr and "zeish keys add" in done.stderr


@pytest.mark.full
def test_a_name_separates_servers_and_the_key_does_not(template, launch):
    new_key = f"new-{KEY}"
    with Server() as other, Server() as first:
        box = Sandbox.create(timeout=0, **first.access)
        box.run_code("x = 1")
        saved = box.create_snapshot().snapshot_id
        box.pause()
        assert not listed(other, "sandboxes") and not listed(other, "snapshots")
        with pytest.raises(SandboxNotFoundException, match="unknown here"):
            Sandbox.connect(box.sandbox_id, **other.access)
        with pytest.raises(TemplateException):
            Sandbox.create(saved, **other.access)
        assert not Sandbox.delete_snapshot(saved, **other.access)

        here, there = (launch(env=server.env, snapshot_scope=first.name) for server in (first, other))
        here.run("%snapshot mine")
        assert "no snapshot 'mine'" in there.attempt("%restore mine").error
        here.run("%snapshots rm mine")
        for kernel in (here, there):
            kernel.stop()

    with Server("--name", first.name, env={"ZEISH_API_KEY": new_key}) as second:
        access = {**second.access, "api_key": new_key}
        with Sandbox.connect(box.sandbox_id, **access) as box:
            assert box.run_code("x").text == "1"
        assert Sandbox.delete_snapshot(saved, **access)


@pytest.mark.parametrize("name", ["", "../up", "a*", "a@b", "é", "a" * 65])
def test_a_name_that_cannot_be_used_is_refused(name, capsys):
    with pytest.raises(SystemExit):
        cli.main(["serve", "--name", name])
    assert "up to 64 letters" in capsys.readouterr().err
