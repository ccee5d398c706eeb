"""Volumes through E2B's Python client."""

import io

import httpx
import pytest
from e2b import Sandbox, SandboxException, Volume
from e2b.exceptions import VolumeException, VolumePathNotFoundException
from server.running import KEY, bearer


@pytest.fixture
def volume(e2b_env, server, monkeypatch):
    monkeypatch.setenv("E2B_VOLUME_API_URL", server.url)
    volume = Volume.create(f"e2b-{KEY[-8:]}")
    yield volume
    assert Volume.destroy(volume.volume_id) and not Volume.destroy(volume.volume_id)


def test_any_user_works_in_a_volume_that_outlives_its_sandbox(volume):
    volume.write_file("/in/a.txt", io.BytesIO(b"1\n"))
    with Sandbox.create("default", volume_mounts={"/mnt/data": volume}) as box:
        box.commands.run("echo 2 >> in/a.txt; mkdir out; whoami > out/who", user="nobody", cwd="/mnt/data")
        assert box.get_info().volume_mounts == [{"name": volume.name, "path": "/mnt/data"}]
    assert [one.path for one in volume.list("/", depth=2)] == ["/in", "/in/a.txt", "/out", "/out/who"]
    with Sandbox.create("default", volume_mounts={"/data": volume.name}) as box:
        box.commands.run("cat /data/in/a.txt >> /data/out/who", user="nobody", cwd="/")
        box.files.write("/data/out/b.txt", "b", user="nobody")
    assert volume.read_file("out/who") == "nobody\n1\n2\n" and volume.get_info("out/b.txt").uid == 65534
    with pytest.raises(VolumeException, match="force"):
        volume.write_file("out/who", "", force=False)
    assert volume.update_metadata("out/who", mode=0o600).mode == 0o600
    volume.remove("out")
    with pytest.raises(VolumePathNotFoundException):
        volume.read_file("out/who")
    with pytest.raises(SandboxException, match="no volume called"):
        Sandbox.create("default", volume_mounts={"/data": "absent"})


def test_a_token_opens_one_volume_and_is_never_sent_to_e2b(volume, server, monkeypatch):
    other = Volume.create(f"other-{KEY[-8:]}")
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        address = f"/volumecontent/{volume.volume_id}/dir"
        for token, query, status in [
            (volume.token, "path=/../..", 200),
            (volume.token, "path=/&depth=many", 400),
            (volume.token, "path=%ff", 400),
            (volume.token, "", 400),
            *((wrong, "path=/", 401) for wrong in (other.token, KEY, "x")),
        ]:
            assert http.get(f"{address}?{query}", headers=bearer(token)).status_code == status
        assert http.get("/volumes", headers={"X-API-Key": volume.token}).status_code == 401
        for mounts in ("x", [1], [{"path": [], "name": "a"}], [{"path": "/a", "name": volume.name}] * 2):
            given = {"templateID": "default", "volumeMounts": mounts}
            assert http.post("/sandboxes", json=given, headers={"X-API-Key": KEY}).status_code == 400
    Volume.destroy(other.volume_id)
    monkeypatch.delenv("E2B_VOLUME_API_URL")
    port = server.url.rpartition(":")[2]
    assert Volume.connect(volume.volume_id)._get_volume_config().api_url == f"https://api.localhost:{port}"


def test_a_tenant_has_its_own_volumes_within_its_storage(volume, server):
    key = server.keys("add", "small", "--storage", "2M")
    assert not Volume.list(api_key=key) and not Volume.destroy(volume.volume_id, api_key=key)
    with pytest.raises(SandboxException, match="no volume called"):
        Sandbox.create("default", volume_mounts={"/data": volume.name}, api_key=key)
    own = Volume.create(volume.name, api_key=key)
    own.write_file("fits", bytes(1 << 20))
    with pytest.raises(VolumeException, match="storage is used up"):
        own.write_file("more", bytes(8 << 20))
    assert server.http.get("/usage", headers=bearer(key)).json()["storage"] == (1 << 20) + (64 << 10)
    assert not volume.exists("fits") and Volume.destroy(own.volume_id, api_key=key)
