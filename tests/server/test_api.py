import os
import ssl
import subprocess
import sys

import pytest
from server.running import KEY, ZEISH, Server, bearer, until

from zeish_kernel import AuthenticationException, CapacityException, Sandbox, SandboxException
from zeish_kernel.base.version import VERSION

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.api.exceptions.EmulationWarning")
_ENDING = "KillSandbox|Pause|Resume|SetTimeout|Snapshot$"
"""Operations that would end the live sandbox or fill the store, so they are fuzzed once it is gone."""


@pytest.fixture(scope="module")
def server(template):
    flags = "--max-machines", "2", "--token-seconds", "3", "--envs", "SERVER_SECRET"
    with Server(*flags, env={"SERVER_SECRET": "only-the-servers"}) as server:
        yield server


def problem(response):
    (error,) = response.json().values()
    assert set(error) == {"code", "message", "cause", "cure"}
    return response.status_code, error["code"]


def test_tokens_open_one_sandbox_for_a_short_time(server):
    http = server.http
    with Sandbox.create(**server.access) as parent, parent.fork()[0] as clone:

        def issue():
            return http.post(f"/sandboxes/{parent.sandbox_id}/token").json()["token"]

        def use(box, token):
            return http.get(f"/sandboxes/{box.sandbox_id}/commands", headers=bearer(token))

        assert until(lambda: use(parent, issue()).is_success)
        token = issue()
        for refused in (use(clone, token), use(parent, KEY), use(parent, "none"), use(parent, "9" + token)):
            assert problem(refused) == (401, "unauthenticated") and "expired" not in refused.text
        bare = http.build_request("POST", f"/sandboxes/{parent.sandbox_id}/code", json={"code": "1"})
        del bare.headers["Authorization"]
        assert http.send(bare).status_code == 401
        assert http.post(f"/sandboxes/{parent.sandbox_id}/clone", headers=bearer(issue())).status_code == 401
        until(lambda: "expired" in use(parent, token).text)

        seen = parent.commands.run("cat /proc/[0-9]*/environ /proc/cmdline; true").stdout
        assert "PATH=" in seen and not any(secret in seen for secret in (KEY, token, "only-the-servers"))
        with pytest.raises(CapacityException, match="at capacity"):
            Sandbox.create(**server.access)
        assert "zeish_machines 2.0" in http.get(f"{server.url}/metrics").text
        clone.pause()
        assert problem(http.post(f"/sandboxes/{clone.sandbox_id}/token")) == (409, "not_running")


def test_an_idempotency_key_makes_one_sandbox(server):
    http, once = server.http, {"Idempotency-Key": "a"}
    first, again = (http.post("/sandboxes", json={}, headers=once).json() for _ in range(2))
    assert first == again and len(http.get("/sandboxes?state=running").json()["items"]) == 1
    assert problem(http.post("/sandboxes", json={"timeout": 9}, headers=once)) == (
        422,
        "idempotency_key_reused",
    )
    assert http.delete(f"/sandboxes/{first['sandbox_id']}").json() == {"done": True}


@pytest.mark.parametrize(
    "settings",
    [
        {"workspace": "copy"},
        {"workspace_root": "elsewhere"},
        {"snapshot_scope": "other"},
        {"snapshot": "0" * 32},
        {"vmm": "qemu"},
        {"envs": ["SERVER_SECRET"]},
        {"envs": {"A": KEY}},
        {"network": ["internet", "localhost:5432"]},
        {"memory": "1T"},
        {"disk": "1T"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_client_cannot_widen_the_servers_settings(server, settings):
    assert problem(server.http.post("/sandboxes", json={"settings": settings})) == (400, "invalid_argument")


def test_errors_have_one_shape_and_lists_have_pages(server, template):
    http = server.http
    assert problem(http.post("/sandboxes", json={"template": template.id})) == (404, "template_error")
    assert problem(http.get("/absent")) == (404, "not_found")
    assert problem(http.put("/sandboxes")) == (405, "method_not_allowed")
    assert problem(http.post("/sandboxes", content=b"{")) == (400, "invalid_argument")
    assert problem(http.post("/sandboxes", content=bytes(17 << 20))) == (413, "too_large")
    assert problem(http.get(f"{server.url}/metrics", headers=bearer("wrong"))) == (401, "unauthenticated")
    assert http.get("/health", headers=bearer("wrong")).json() == {"status": "ok"}
    first = http.get("/templates?limit=1").json()
    rest = http.get("/templates", params={"next_token": first["next_token"]}).json()
    assert (
        first["items"] + rest["items"] == http.get("/templates").json()["items"] and len(first["items"]) == 1
    )
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_url=server.url, api_key="wrong")


def test_paused_sandboxes_and_snapshots_survive_a_restart(template):
    with Server() as first:
        box = Sandbox.create(**first.access)
        box.run_code("x = 1")
        saved = box.create_snapshot("base")
        box.run_code("x = 2")
        box.pause()
    with pytest.raises(SandboxException, match="can't be reached"):
        box.get_info()
    with Server("--name", first.name) as second, Sandbox.connect(box.sandbox_id, **second.access) as box:
        assert box.run_code("x").text == "2"
        box.restore("base")
        assert box.run_code("x").text == "1"
        assert Sandbox.delete_snapshot(saved.snapshot_id, **second.access)


def test_tls_and_the_rate_limit(tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=cert)
    with Server("--tls-cert", cert, "--tls-key", key, "--rate-limit", "1", verify=trust) as server:
        assert server.url.startswith("https://127.0.0.1:")
        until(lambda: server.http.get("/templates").headers.get("Retry-After"))
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        assert not Sandbox.delete_snapshot("absent", **server.access)


def test_only_a_client_that_gives_another_version_is_refused(tmp_path):
    series = VERSION.rpartition(".")[0]
    with Server(env={"ZEISH_HOME": str(tmp_path)}) as server:
        for headers in ({}, {"Zeish-Version": VERSION}, {"Zeish-Version": f"{series}.99"}):
            answer = server.http.get("/sandboxes", headers=headers)
            assert (answer.status_code, answer.headers["Zeish-Version"]) == (200, VERSION)
        for other in (f"{series}0.0", "99.0.0", "none"):
            answer = server.http.post("/sandboxes", headers={"Zeish-Version": other})
            assert problem(answer) == (400, "version_mismatch")
            assert f"{VERSION}, and this client has {other}" in answer.text


def test_it_never_runs_without_a_key():
    done = subprocess.run([*ZEISH, "serve", "--port", "0"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "ZEISH_API_KEY" in done.stderr


@pytest.mark.parametrize("command", ["serve", "mcp"])
def test_emulation_must_be_asked_for(command, monkeypatch, capsys):
    from zeish_kernel import cli
    from zeish_kernel.machine import choice

    async def no_kvm(home, wanted, progress, choose=choice.choose):
        return await choose(home, "qemu", progress)

    monkeypatch.setattr(choice, "choose", no_kvm)
    monkeypatch.setenv("ZEISH_API_KEY", KEY)
    assert cli.main([command, "--vmm", "auto"]) == 1 and "--vmm qemu" in capsys.readouterr().err


@pytest.mark.full
def test_schemathesis_finds_no_fault(template, tmp_path):
    """Against a server that is full, so that made-up requests start no machines."""
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Server("--max-machines", "1", "--rate-limit", "100000", "--token-seconds", "3600") as server:
        box = Sandbox.create(timeout=0, network="none", **server.access)
        token = server.http.post(f"/sandboxes/{box.sandbox_id}/token").json()["token"]
        (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.sandbox_id" = "{box.sandbox_id}"\n')
        passes = (
            (KEY, "--exclude-operation-id-regex", _ENDING),
            (token, "--include-path-regex", "/(code|commands|processes|files|watchers|desktop|ports)"),
            (KEY, "--include-operation-id-regex", _ENDING),
        )
        for number, (secret, *selection) in enumerate(passes):
            if number == 2:
                box.kill()
            argv = [
                sys.executable,
                "-m",
                "schemathesis.cli",
                "run",
                f"{server.url}/api/v1/openapi.json",
                *selection,
            ]
            options = (
                f"--checks {checks} --max-examples 5 --phases fuzzing --seed 1 --suppress-health-check all"
            )
            done = subprocess.run(
                [
                    *argv,
                    *options.split(),
                    "--request-timeout",
                    "120",
                    "-H",
                    f"Authorization: Bearer {secret}",
                ],
                cwd=tmp_path,
                env={**os.environ, "NO_PROXY": "127.0.0.1"},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0 and "passed" in done.stdout, done.stdout[-5000:] + done.stderr[-2000:]
