"""Several servers on one home."""

import uuid

import pytest
from server.running import KEY, Server

from zeish_kernel import Sandbox, SandboxNotFoundException, TemplateException, WentBackWarning, cli

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")]


def listed(server, kind):
    items = server.http.get(f"/{kind}?limit=1000").json()["items"]
    return {item.get("sandbox_id") or item["snapshot_id"] for item in items}


def test_a_name_separates_servers_and_a_live_one_keeps_its_own(template, launch):
    name, new_key = uuid.uuid4().hex, {"ZEISH_API_KEY": f"new-{KEY}"}
    with (
        Server() as unnamed,
        Server("--name", f"{name}-2") as other,
        Server("--name", name, env=new_key) as second,
    ):
        second.access["api_key"] = new_key["ZEISH_API_KEY"]
        second.http.headers["Authorization"] = f"Bearer {second.access['api_key']}"
        with Server("--name", name) as first:
            box = Sandbox.create(timeout=0, **first.access)
            box.run_code("x = 1")
            saved = box.create_snapshot().snapshot_id
            for change in (box.pause, box.connect):
                change()
                assert listed(first, "sandboxes") == {box.sandbox_id} and not listed(second, "sandboxes")
                with pytest.raises(SandboxNotFoundException, match="another running server"):
                    Sandbox.connect(box.sandbox_id, **second.access)
                assert second.http.delete(f"/sandboxes/{box.sandbox_id}").status_code == 404
            assert box.run_code("x += 1; x").text == "2"

        for server in (unnamed, other):
            assert box.sandbox_id not in listed(server, "sandboxes") and saved not in listed(
                server, "snapshots"
            )
            with pytest.raises(SandboxNotFoundException, match="unknown here"):
                Sandbox.connect(box.sandbox_id, **server.access)
            with pytest.raises(TemplateException):
                Sandbox.create(saved, **server.access)
            assert not Sandbox.delete_snapshot(saved, **server.access)

        assert listed(second, "snapshots") == {saved}
        with pytest.warns(WentBackWarning), Sandbox.connect(box.sandbox_id, **second.access) as box:
            assert box.run_code("x").text == "1"
        assert Sandbox.delete_snapshot(saved, **second.access) and not listed(second, "sandboxes")

        here, there = (launch(env=server.env, snapshot_scope=name) for server in (other, unnamed))
        here.run("%snapshot mine")
        assert "no snapshot 'mine'" in there.attempt("%restore mine").error
        here.run("%snapshots rm mine")
        for kernel in (here, there):
            kernel.stop()


@pytest.mark.parametrize("name", ["", "../up", "a*", "a@b", "é", "a" * 65])
def test_a_name_that_cannot_be_used_is_refused(name, capsys):
    with pytest.raises(SystemExit):
        cli.main(["serve", "--name", name])
    assert "up to 64 letters" in capsys.readouterr().err
