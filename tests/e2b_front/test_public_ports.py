"""`allowPublicTraffic`, and what E2B's command line asks."""

import json

import e2b
import httpx
import pytest
from server.running import KEY, Server, until

PUBLIC = {"allow_public_traffic": True}


def visit(server, box, path="/", port=8000, **headers):
    return httpx.get(server.url + path, headers={"Host": box.get_host(port), **headers}, trust_env=False)


def serving(**options):
    box = e2b.Sandbox.create("default", timeout=3000, **options)
    box.commands.run("python3 -m http.server -d /etc 8000", background=True, timeout=0)
    return box


def test_a_public_sandboxs_ports_need_only_its_host_name(server, e2b_env):
    with serving(network=PUBLIC, api_key=server.keys("add", "public")) as box:
        until(lambda: visit(server, box, "/hostname").is_success)
        for port, path in ((49983, "/files?path=/etc/hostname"), (49999, "/contexts")):
            assert visit(server, box, path, port).status_code == 401
        # By headers, a guest's page would be served under the name of the operator's.
        by_headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "8000"}
        assert httpx.get(server.url, headers=by_headers, trust_env=False).status_code == 403
        box.pause()
        assert visit(server, box).status_code == 502
        box.connect()
        assert visit(server, box, "/hostname").is_success


def test_the_older_route_of_logs(server, e2b_env):
    with e2b.Sandbox.create("default") as box:
        box.commands.run("echo logged")
        assert visit(server, box).status_code == 403
        url = f"{server.url}/sandboxes/{box.sandbox_id}/logs"
        (line,) = server.http.get(url, headers={"X-API-Key": KEY}).json()["logs"]
        assert "echo logged" in json.loads(line["line"])["message"]


@pytest.mark.full
def test_the_operator_decides_also_for_sandboxes_that_exist(template):
    with Server("--public-traffic", "default", "--pause-on-stop") as server:
        options = {**server.access, "sandbox_url": server.url}
        box = serving(**options)
        until(lambda: visit(server, box).is_success)
        with e2b.Sandbox.create("default", network={"allow_public_traffic": False}, **options) as private:
            assert visit(server, private).status_code == 403
    with Server("--public-traffic", "never", "--name", server.name) as server:
        assert visit(server, box).status_code == 403
        assert visit(server, box, **{"E2B-Traffic-Access-Token": box.traffic_access_token}).is_success
        with pytest.raises(e2b.SandboxException, match="opens no sandbox's ports"):
            e2b.Sandbox.create("default", network=PUBLIC, **server.access)
        assert e2b.Sandbox.kill(box.sandbox_id, **server.access)
