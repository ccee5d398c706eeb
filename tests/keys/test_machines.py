"""Secrets in real machines, with a service on this host's loopback."""

import subprocess
import sys

import pytest
from keys.mock_api import KEY, MockApi
from mcp_server.test_tools import session
from server.running import ZEISH, Server

from zeish_kernel import MissingSecretException, Sandbox
from zeish_kernel.archive import stream

pytestmark = pytest.mark.filterwarnings("ignore:This sandbox runs under")
ASK = """
import os, requests
session = requests.Session()
def ask(url, name="KEY"):
    return session.get(url, headers={"Authorization": f"Bearer {os.environ[name]}"}).text
"""


@pytest.fixture
def api(tmp_path, monkeypatch):
    with MockApi(tmp_path) as api:
        monkeypatch.setenv("CURL_CA_BUNDLE", str(api.ca))
        yield api


def zeish(*words, **options):
    return subprocess.run([*ZEISH, *map(str, words)], capture_output=True, text=True, **options)


def holds(archive, text):
    with archive.open("rb") as file:
        reader, last = stream.Reader(file), b""
        while data := reader._read(stream.CHUNK, exactly=False):
            if text.encode() in last + data:
                return True
            last = data[-100:]
    return False


def test_a_notebook_uses_a_key_that_is_in_none_of_its_files_or_copies(launch, api, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "keys.txt").write_text(f"KEY={KEY}\nOPENAI_API_KEY=sk-0123456789abcdefghijklmn\n")
    kernel = launch(notebook="a.ipynb", env_file="keys.txt", secrets=f"KEY={api.host}", network=api.host)
    assert "OPENAI_API_KEY enters the machine" in kernel.run(ASK).stderr
    assert "known" in kernel.value(f"ask('{api.url}/who')") and not kernel.value("os.path.exists('keys.txt')")
    assert kernel.value(f"os.environ['KEY'] in ask('{api.url}/echo')")
    kernel.run("%snapshot used")
    kernel.run("%restore used")
    kernel.run(f"%%fork 1\nask('{api.url}/who')")
    assert "known" in kernel.value("forks[0].value") and "known" in kernel.value(f"ask('{api.url}/who')")
    assert kernel.run("%secrets").shown.split()[-3:] == ["KEY", api.host, api.host]
    assert f"KEY went to {api.host}" in zeish("logs", project / "a.ipynb").stdout

    export = [
        "export",
        "used",
        archive := tmp_path / "a.zeish",
        "--without-image",
        "--scope",
        project / "a.ipynb",
    ]
    refused = zeish(*export)
    assert "the value of OPENAI_API_KEY:" in refused.stderr and not [*tmp_path.glob("*a.zeish*")]
    assert zeish(*export, "--with-secrets").returncode == 0
    assert holds(archive, "zeish-placeholder-KEY") and not holds(archive, KEY)


def test_a_sandboxs_secrets_change_and_a_pause_stores_none(template, api, home, tmp_path):
    with MockApi(tmp_path, tls=False) as plain, MockApi(tmp_path) as other:
        network, given = [api.host, plain.host, other.host], {"value": KEY, "hosts": [api.host, plain.host]}
        with Server("--network", ",".join(network)) as server:
            box = Sandbox.create(
                network=network,
                secrets={"KEY": given},
                envs={"B": f"x{KEY}", "LATE": "a-new-value"},
                **server.access,
            )
            box.run_code(ASK)

            def sent(to, name="KEY"):
                assert not (run := box.run_code(f"ask('{to.url}/echo', {name!r})")).error, run.error
                return to.last["authorization"].removeprefix("Bearer ")

            assert (sent(api), sent(plain), sent(api, "B")) == (KEY, KEY, f"x{KEY}")
            box.run_code(f"ask('{api.url}/redirect?to={other.url}/echo')")
            assert KEY not in str(other.last) and sent(other).startswith("zeish-placeholder-")
            issuers = box.commands.run(
                f"curl -sv {api.url} {other.url} 2>&1 | grep issuer:"
            ).stdout.splitlines()
            assert len(set(issuers)) == 2
            assert KEY not in box.commands.run("env", envs={"C": KEY}).stdout

            box.update_secrets(
                {"KEY": "the-second-value", "NEW": {"value": "a-new-value", "hosts": [api.host]}}
            )
            assert (sent(api), sent(api, "NEW")) == ("the-second-value", "a-new-value")
            box.update_secrets({"NEW": None})
            assert box.run_code("'NEW' in os.environ").text == "False"
            box.pause()
            box.resume()
            assert sent(api) == "the-second-value"
            box.pause()
            log = [entry.text for entry in box.get_logs() if entry.kind == "secret"]
            assert {f"KEY went to {plain.host}", f"NEW went to {api.host}"} <= set(log)
        (record,) = home.path.glob(f"paused/*/{box.sandbox_id}.json")
        assert not [value for value in (KEY, "second-value", "a-new-value") if value in record.read_text()]
        with Server("--name", server.name, "--network", ",".join(network)) as server:
            with pytest.raises(MissingSecretException, match="the value of KEY again"):
                Sandbox.connect(box.sandbox_id, **server.access)
            with Sandbox.connect(box.sandbox_id, secrets={"KEY": "the-third-value"}, **server.access) as box:
                assert sent(api) == "the-third-value"


@pytest.mark.full
def test_another_program_wakes_a_sandbox_with_its_own_variable(template, api, monkeypatch):
    monkeypatch.setenv("KEY", "the-first-value")
    program = "from zeish_kernel import Sandbox\n"
    program += f"box = Sandbox.create(network=['{api.host}'], secrets={{'KEY': ['{api.host}']}})\n"
    paused = subprocess.check_output(
        [sys.executable, "-c", program + "box.pause(); print(box.sandbox_id)"], text=True
    )
    monkeypatch.delenv("KEY")
    with pytest.raises(MissingSecretException, match="KEY"):
        Sandbox.connect(paused.strip())
    monkeypatch.setenv("KEY", KEY)
    with Sandbox.connect(paused.strip()) as box:
        assert "known" in box.commands.run(f'curl -s -u "me:$KEY" {api.url}/who').stdout


@pytest.mark.full
async def test_a_model_and_a_kernel_on_a_server_use_a_key(launch, api, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    command = f'curl -s -H "Authorization: Bearer $KEY" {api.url}/who; env'
    async with session("--network", api.host, "--secrets", f"KEY={api.host}") as call:
        said = await call("run_command", command=command)
    assert "known" in said and KEY not in said
    monkeypatch.delenv("KEY")
    with Server("--network", api.host) as server:
        kernel = launch(env=server.env | {"KEY": KEY}, network=api.host, secrets=f"KEY={api.host}")
        said = kernel.run(f"%%bash\n{command}").stdout
        assert "known" in said and KEY not in said
        kernel.stop()


@pytest.mark.full
def test_e2bs_rules_set_headers_on_the_host(template, api, monkeypatch):
    import e2b

    def network(value):
        rules = {api.host: [{"transform": {"headers": {"Authorization": f"Bearer {value}"}}}]}
        return {"allow_out": lambda context: list(context.rules), "deny_out": ["0.0.0.0/0"], "rules": rules}

    with Server("--network", api.host) as server:
        for name, value in server.e2b_env.items():
            monkeypatch.setenv(name, value)
        box = e2b.Sandbox.create("default", network=network(KEY), envs={"COPY": KEY})
        assert KEY not in box.commands.run(f"curl -s {api.url}/echo").stdout
        assert api.last["authorization"] == f"Bearer {KEY}"
        box.pause()
    with Server("--name", server.name, "--network", api.host) as server:
        for name, value in server.e2b_env.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(e2b.SandboxException, match="authorization@localhost"):
            e2b.Sandbox.connect(box.sandbox_id)
        e2b.Sandbox.update_network(box.sandbox_id, network("the-second-value"))
        with e2b.Sandbox.connect(box.sandbox_id) as box:
            box.commands.run(f"curl -s {api.url}/echo")
            assert api.last["authorization"] == "Bearer the-second-value"
            box.update_network({"allow_out": [api.host]})
            box.commands.run(f"curl -s {api.url}/echo")
            assert "authorization" not in api.last and KEY not in box.commands.run("env").stdout
