"""One server, with several tenants."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import e2b
import httpx
import pytest
from server.running import KEY, Server, bearer, until

from zeish_kernel import (
    AuthenticationException,
    CapacityException,
    InvalidArgumentException,
    NotEnoughSpaceException,
    NotFoundException,
    Sandbox,
    SandboxException,
    TemplateException,
    cli,
)

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")


@pytest.fixture(scope="module")
def server(template):
    with Server("--snapshot-quota", "200M") as server:
        yield server


def joined(server, tenant, *quotas):
    return {"api_url": server.url, "api_key": server.keys("add", tenant, *quotas)}


def usage(server, access):
    return server.http.get("/usage", headers=bearer(access["api_key"])).json()


def audited(server, home, tenant):
    return (home.path / "servers" / server.name / "audit" / f"{tenant}.jsonl").read_text()


def test_nothing_of_one_tenant_shows_to_another_and_the_log_says_who_did_what(server, home):
    red, blue = joined(server, "red"), joined(server, "blue")
    with Sandbox.create(**red) as box:
        box.run_code(f"x = 'private code'; key = {red['api_key']!r}")
        saved, name = box.create_snapshot("mine").snapshot_id, box.sandbox_id
        assert not any(red["api_key"] in entry.text for entry in box.get_logs())
        for change in (lambda: None, box.pause):
            change()
            for other in (blue, server.access):
                assert not list(Sandbox.list(**other)) and usage(server, other)["storage"] == 0
                headers = bearer(other["api_key"])
                assert not server.http.get("/snapshots", headers=headers).json()["items"]
                for method, path in [("GET", ""), ("GET", "/logs"), ("POST", "/token"), ("DELETE", "")]:
                    theirs, absent = (
                        server.http.request(method, f"/sandboxes/{one}{path}", headers=headers)
                        for one in (name, "0" * 20)
                    )
                    assert theirs.status_code == 404 and theirs.text == absent.text.replace("0" * 20, name)
                with pytest.raises(TemplateException):
                    Sandbox.create(saved, **other)
                assert not Sandbox.delete_snapshot(saved, **other)
                with pytest.raises(e2b.SandboxNotFoundException):
                    e2b.Sandbox.connect(name, **other)
        with Sandbox.create(magics=True, **blue) as own:
            with pytest.raises(NotFoundException):
                own.restore(saved)
            for magic in ("%restore {}", "%diff {}", "%%fork 1 --from {}\n1"):
                assert "no snapshot" in own.run_code(magic.format(saved)).error.value
        assert box.connect().run_code("x").text == "'private code'"
        with pytest.raises(InvalidArgumentException, match="must not enter a guest"):
            Sandbox.create(envs={"A": blue["api_key"]}, **red)
    assert server.http.get(f"{server.url}/metrics", headers=bearer(red["api_key"])).status_code == 401
    assert server.http.delete(f"/snapshots/{KEY}", headers=bearer(red["api_key"])).is_success
    assert server.http.get("/snapshots/a-mistyped-long-key", headers=bearer("wrong")).is_client_error
    assert server.http.get("/sandboxes/a-mistyped-long-key", headers=bearer("wrong")).status_code == 401
    assert Sandbox.delete_snapshot(saved, **red)

    lines = [json.loads(line) for line in audited(server, home, "red").splitlines()]
    (key_id,) = json.loads(server.keys("ls", "red", "--json"))[0]["keys"]
    did = [
        (one["operation"], one["ids"]) for one in lines if one.get("key") == key_id and one["status"] == 200
    ]
    assert (lines[0]["operation"], lines[0]["ids"]) == ("keys add", [key_id])
    assert did[0] == ("CreateSandbox", [name]) and ("CreateSnapshot", [saved]) in did
    assert {"RunCode", "PauseSandbox", "KillSandbox", "DeleteSnapshot"} <= dict(did).keys()
    assert '"status": 401' in audited(server, home, "_refused")
    stored = "".join(path.read_text() for path in (home.path / "servers" / server.name).rglob("*.json*"))
    assert not [one for one in (KEY, red["api_key"], "private code", "mistyped") if one in stored]


def test_a_withdrawn_key_ends_with_its_tokens_and_its_requests_and_loses_nothing(server):
    first, second = joined(server, "green"), joined(server, "green")
    first_id = next(iter(json.loads(server.keys("ls", "green", "--json"))[0]["keys"]))
    box = Sandbox.create(timeout=0, **first)
    theirs = e2b.Sandbox.connect(box.sandbox_id, sandbox_url=server.url, **first)
    theirs.files.write("/tmp/kept", "kept")
    signed = theirs.download_url("/tmp/kept")
    assert httpx.get(signed, trust_env=False).text == "kept"
    same = Sandbox.connect(box.sandbox_id, **second)
    with ThreadPoolExecutor() as pool:
        following = pool.submit(box.commands.run, "sleep 7777", timeout=0)
        until(same.commands.list)
        server.keys("rm", "green", "--key", first_id)
        assert isinstance(following.exception(), SandboxException)
    with pytest.raises(AuthenticationException):
        box.run_code("1")
    with pytest.raises(e2b.AuthenticationException):
        theirs.files.read("/tmp/kept")
    assert httpx.get(signed, trust_env=False).status_code == 401
    same.run_code("x = 1")

    server.keys("rm", "green")
    until(lambda: "zeish_machines 0.0" in server.http.get(f"{server.url}/metrics").text)
    with Sandbox.connect(box.sandbox_id, **joined(server, "green")) as again:
        assert again.run_code("x").text == "1"


def test_machines_and_memory_are_counted_for_the_tenant_with_all_clones(server):
    small = joined(server, "small", "--machines", "1")
    with Sandbox.create(magics=True, **small) as box:
        for another in (lambda: Sandbox.create(**small), box.fork, lambda: box.map("item", [1])):
            with pytest.raises(CapacityException, match="may run 1 machines"):
                another()
        assert "may run 1 machines" in box.run_code("%%fork 2\n1").error.value
        server.keys("set", "small", "--machines", "none", "--memory", "5G")
        assert [one.text for one in box.map("item", [1, 2])] == ["1", "2"]
        with pytest.raises(CapacityException, match="5 GiB of memory together"):
            box.fork(count=2)
        assert (usage(server, small)["machines"], usage(server, small)["memory"]) == (1, 2 << 30)


@pytest.mark.full
def test_storage_is_counted_for_the_tenant_before_it_is_taken(server):
    access = joined(server, "hoarder")

    def hoard(box):
        box.run_code("import os; held = os.urandom(120 << 20)")
        return box.create_snapshot().snapshot_id

    boxes = [Sandbox.create(timeout=0, **access) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        tries = [pool.submit(hoard, box) for box in boxes]
    (saved,) = [one.result() for one in tries if not one.exception()]
    refused = [box for box, one in zip(boxes, tries, strict=True) if one.exception()]
    assert all(isinstance(one.exception(), NotEnoughSpaceException | None) for one in tries)
    used = usage(server, access)
    assert 120 << 20 < used["snapshots"][saved] == used["storage"] <= used["max_storage"] == 200 << 20
    with pytest.raises(NotEnoughSpaceException, match="may store 200 MiB"):
        refused[0].pause()
    refused[0].fork()[0].kill()  # what a fork has saved counts once a snapshot rests on it
    with pytest.raises(NotEnoughSpaceException):
        refused[0].create_snapshot()
    assert Sandbox.delete_snapshot(saved, **access) and refused[0].pause()
    assert refused[0].connect().run_code("len(held)").text == str(120 << 20)
    for box in boxes:
        box.kill()


@pytest.mark.full
def test_a_pause_is_judged_as_replacing_the_last(server):
    with Sandbox.create(timeout=0, **joined(server, "pauser")) as box:
        box.run_code("import numpy as np; held = np.zeros(15 << 20); rng = np.random.default_rng()")
        for _ in range(2):
            box.run_code("rng.random(out=held);")
            assert box.pause() and box.connect()


@pytest.mark.full
def test_a_kernels_history_gives_way_and_its_last_state_outlasts_its_key(server, launch):
    access = joined(server, "writer")
    settings = {"snapshot_scope": "writer", "autosnapshot": "every", "workspace": "none"}
    kernel = launch(env={**server.env, "ZEISH_API_KEY": access["api_key"]}, resume="ask", **settings)
    kernel.run("import numpy as np; held = np.zeros(4 << 20); rng = np.random.default_rng()")
    for _ in range(4):
        kernel.run("rng.random(out=held);")
    assert usage(server, access)["storage"] > 120 << 20
    with Sandbox.create(**access) as box:
        box.run_code("import os; held = os.urandom(70 << 20)")
        assert Sandbox.delete_snapshot(box.create_snapshot().snapshot_id, **access)
    kernel.run("last = rng.random(30 << 20)")
    server.keys("rm", "writer")
    until(lambda: "zeish_machines 0.0" in server.http.get(f"{server.url}/metrics").text)
    kernel.stop()
    env = {**server.env, "ZEISH_API_KEY": joined(server, "writer", "--storage", "2G")["api_key"]}
    kernel = launch(env=env, resume="ask", **settings)
    kernel.run("%resume")
    assert kernel.value("len(last)") == 30 << 20
    kernel.stop()


def test_a_client_narrows_its_network(template):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [listener.getsockname()[1] for listener in (one, other)]
        network = ",".join(["internet", *(f"localhost:{port}" for port in ports)])
        with (
            Server("--network", network) as server,
            Sandbox.create(network=["api.example:443", f"localhost:{ports[0]}"], **server.access) as box,
        ):
            code = f"import socket; [not socket.socket().connect_ex(('127.0.0.1', port)) for port in {ports}]"
            assert box.run_code(code).text == "[True, False]"
            box.update_network(["db.corp"])
            assert "public:db.corp" in box.get_logs()[-1].text


def test_keys_alone_are_enough_and_a_damaged_file_changes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ZEISH_HOME", str(tmp_path))
    assert cli.main(["keys", "rm", "nobody"]) == 1 and "zeish keys ls" in capsys.readouterr().err
    assert cli.main(["keys", "add", "only", "--storage", "1G"]) == 0
    key, file = capsys.readouterr().out.strip(), tmp_path / "servers/api/keys.json"
    assert cli.main(["keys", "ls"]) == 0 and "1 GiB" in capsys.readouterr().out
    assert file.stat().st_mode & 0o077 == 0
    with Server(env={"ZEISH_API_KEY": ""}, defaults=True) as server:
        file.write_text("{")
        assert server.http.get("/usage", headers=bearer(key)).json()["tenant"] == "only"
        for wrong in ({"Authorization": "Bearer"}, bearer(KEY), bearer(key[:-1])):
            assert server.http.get("/usage", headers=wrong).status_code == 401
    assert cli.main(["keys", "add", "only"]) == 1 and "is damaged" in capsys.readouterr().err


def test_a_request_that_never_ends_is_audited_too(server, home):
    key = joined(server, "sly")["api_key"]
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
        client.sendall(
            f"POST /sandboxes HTTP/1.1\r\nHost: a\r\nX-API-Key: {key}\r\nExpect: 100-continue\r\n".encode()
        )
        client.sendall(b"Content-Length: 9\r\n\r\n")
        assert b" 100 " in client.recv(100)
        assert server.http.get("/health").is_success
    until(lambda: '"request": "POST /sandboxes", "ids": [], "status": 499' in audited(server, home, "sly"))
