"""Real kernels on the host of world.py. test_world.py runs these: they make no sense anywhere else."""

import ast
import os
import re
from pathlib import Path

import pytest
from keys.mock_api import COMMIT, KEY, LARGE
from network import world

from zeish_kernel import Sandbox
from zeish_kernel.network import checks
from zeish_kernel.store import memory_files, names
from zeish_kernel.store.store import Store
from zeish_kernel.vmm.jail import checks as jail_checks

FOLDER = Path(os.environ["WORLD"])
COMPANY = {
    "PIP_INDEX_URL": f"https://{world.LOGIN}@mirror.corp:8443/{world.TOKEN}/simple",
    "PIP_CERT": str(FOLDER / "ca.pem"),
}
TOOLS = """
import http.client, importlib.util, os, socket, ssl

def echo(host, port, size=4):
    try:
        with socket.create_connection((host, port), 60) as server:
            sent = os.urandom(size)
            server.sendall(sent)
            return server.makefile("rb").read(size) == sent
    except TimeoutError:
        return "slow"
    except OSError:
        return False

def tunnel(host, port):
    proxy = http.client.HTTPConnection("127.0.0.54", 13128, timeout=200)
    proxy.request("CONNECT", f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    return proxy.getresponse().status

def get(port, target, method="GET"):
    proxy = http.client.HTTPConnection("127.0.0.54", port, timeout=200)
    proxy.request(method, target)
    response = proxy.getresponse()
    return response.status, len(response.read()) if response.status == 200 else 0
"""


@pytest.fixture(scope="module")
def port():
    """Of a server on every address of the host."""
    assert os.getuid() == world.USER
    return world.serve(world.Server(("::", 0), world.Echo)).server_address[1]


def reached(kernel, targets):
    """Which of these the guest reaches, where its tap and the proxy must agree and neither may hang."""
    outcomes = kernel.value(f"[(echo(*target), tunnel(*target)) for target in {targets}]")
    pairs = dict(zip(targets, outcomes, strict=True))
    assert set(outcomes) <= {(True, 200), (False, 403)}, pairs
    return [target for target, (direct, _) in pairs.items() if direct]


def of_the_host(port):
    addresses = [each.partition("/")[0] for each in world.HOST]
    aliases = ["198.19.254.2", "198.19.254.3", "198.19.254.129", "fd00::2", "127.0.0.1", "::1", "localhost"]
    return [(host, port) for host in (*addresses, *aliases, "rebound.example")]


PUBLIC = [("www.example", 5432), ("192.31.196.9", 5433), ("2620:4f:8000::9", 5432)]
PRIVATE = [(host, 5432) for host in ("db.corp", "10.9.0.9", "::ffff:10.9.0.9", "fd09::9", "169.254.7.9")]


def asked():
    return (FOLDER / "asked-full").read_text().split()


def test_internet_is_public_addresses_and_works_after_a_restore_and_in_clones(launch, port, home):
    assert all(finding.ok for finding in (*checks.checks(home), *jail_checks.checks(home)))
    kernel = launch()
    kernel.run(TOOLS)
    kernel.run("%snapshot unused")
    assert reached(kernel, [*PUBLIC[::-1], *PRIVATE, *of_the_host(port)]) == PUBLIC[::-1]
    assert kernel.value("echo('www.example', 5432, 200_000)") is True
    assert kernel.value("get(13128, 'http://www.example/debian/tiny.deb')") == (200, len(world.DEB))
    kernel.run("echo('10.9.0.9', 7777)")
    shown = kernel.run("%vm").shown
    assert re.search(r"Network +internet\n", shown) and re.search(r"Refused .*10\.9\.0\.9:7777", shown), shown

    kernel.run("listener = socket.create_server(('', 8000)); word = 'saved'")
    kernel.run("%snapshot used")
    kernel.run("word = 'later'")
    kernel.run("%restore used")
    assert kernel.value("word, echo('192.31.196.9', 5432)") == ("saved", True)
    kernel.run(
        "%%fork 2\n"
        "outside = socket.create_connection(('192.31.196.9', 5432))\n"
        "socket.create_connection((outside.getsockname()[0], 8000)).send(b'%d' % fork_index)\n"
        "outside.getsockname()[0], listener.accept()[0].recv(1), echo('www.example', 5432), echo('10.9.0.9', 5432)"
    )
    # All have one address, at which each finds only itself.
    values = kernel.value("[run.error or run.value for run in forks]")
    assert values == [("198.19.254.130", index, True, False) for index in (b"0", b"1")]


def test_a_public_entry_admits_only_what_the_internet_would(launch, port):
    kernel = launch(network="public:www.example:5432, public:db.corp, public:0.0.0.0/0:5433")
    kernel.run(TOOLS)
    listed = [("www.example", 5432), ("192.31.196.9", 5433)]
    others = [("db.corp", 5432), ("10.9.0.9", 5433), ("www.example", 80), ("2620:4f:8000::9", 5433)]
    others += [(host, 5433) for host, _ in of_the_host(port)]
    assert reached(kernel, [*listed, *others]) == listed


def test_a_list_admits_only_its_entries_and_a_snapshot_follows_todays_policy(launch, port):
    entries = f"db.corp:5432, *.cdn.example, fd09::/64, rebound.example, localhost:{port}"
    kernel = launch(network=entries, snapshot_scope="lists")
    kernel.run(TOOLS)
    listed = [("db.corp", 5432), ("a.cdn.example", 5433), ("fd09::9", 5433), ("localhost", port)]
    others = [("db.corp", 5433), ("10.9.0.8", 5432), ("inner.cdn.example", 5432), ("rebound.example", 9)]
    others += [("2620:4f:8000::9", 5432), ("10.9.0.1", port), ("leak.example", 80), ("leak.db.corp", 5432)]
    assert reached(kernel, [*listed, *others]) == listed
    assert "db.corp" in asked() and not [name for name in asked() if "leak" in name]
    assert "leak.example" in kernel.run("%vm").shown
    kernel.run("%snapshot open")

    closed = launch(network="none", snapshot_scope="lists")
    closed.run("%restore open")
    before = asked()
    assert reached(closed, [*listed, *PUBLIC, *PRIVATE, ("10.9.0.9", 53)]) == []
    assert asked() == before
    assert re.search(r"Network +none\nRefused .*192\.31\.196\.9:5433", closed.run("%vm").shown)


@pytest.mark.filterwarnings("ignore:This sandbox runs under")
def test_a_running_sandboxs_policy_opens_and_closes(port):
    targets = [("db.corp", 5432), ("192.31.196.9", 5433), ("2620:4f:8000::9", 5432), ("localhost", port)]

    class Guest:
        def value(self, code):
            return ast.literal_eval(box.run_code(code).text)

    with Sandbox.create(network="none", timeout=0) as box:
        box.run_code(TOOLS)
        assert reached(Guest(), targets) == []
        box.update_network(["db.corp:5432", "internet", f"localhost:{port}"])
        assert reached(Guest(), targets) == targets
        box.run_code(f"held = [socket.create_connection(at, 60) for at in {targets[::3]}]")
        box.update_network({})
        assert reached(Guest(), targets) == targets[1:3]
        box.run_code(
            "def still(one):\n try: one.send(b'x'); return one.recv(1)\n except ConnectionError: return b''"
        )
        assert Guest().value("[*map(still, held)]") == [b"", b""]
        box.update_network({"allow_internet_access": False})
        box.pause()
        box.resume()
        assert reached(Guest(), targets) == []
        assert "192.31.196.9:5433" in [entry.text for entry in box.get_logs() if entry.kind == "refused"]


def test_a_company_mirror_serves_pip_and_apt_and_its_login_stays_on_the_host(launch):
    plain = launch(snapshot_scope="mirror")
    plain.run(TOOLS)
    plain.run(
        f"!rm /etc/apt/sources.list.d/*; echo deb [trusted=yes] {world.MIRROR}/debian ./ >/etc/apt/sources.list"
    )
    assert reached(plain, [("mirror.corp", 8443)]) == []
    plain.run("%snapshot before")
    plain.stop()

    apt = {"ZEISH_DEBIAN_MIRROR": f"https://{world.LOGIN}@mirror.corp:8443/debian"}
    kernel = launch(env=COMPANY | apt, snapshot_scope="mirror")
    kernel.run("%restore before")
    assert "Successfully installed tiny" in (said := kernel.run("%pip install tiny", 300).stdout), said
    said = kernel.run("!cd /tmp && apt-get -qq update && apt-get -qq download tiny; wc -c *.deb", 300).stdout
    assert f"{len(world.DEB)} tiny" in said, said
    assert kernel.value("get(13129, '/admin'), get(13129, '/hidden-1/simple/tiny/', 'PUT')") == (
        (403, 0),
        (403, 0),
    )
    # The mirror's own port is open and its CA is trusted, but there the guest has no login.
    kernel.run("direct = http.client.HTTPSConnection('mirror.corp', 8443); direct.request('GET', '/admin')")
    assert kernel.value("direct.getresponse().status, echo('mirror.corp', 5432)") == (401, False)

    kernel.run("%snapshot installed")
    kernel.run("%restore before")
    assert kernel.value("importlib.util.find_spec('tiny')") is None
    kernel.run("%restore installed")
    assert kernel.value("__import__('tiny').WORD") == "tiny"
    with Store(kernel.home) as store:
        memory_files.prepare(store, node := names.resolve(store, "mirror", "installed"))
        memory = memory_files.cached_path(store, node.memory)
    assert holds(memory, b"tiny-1.0") and not holds(memory, world.LOGIN.partition(":")[2].encode())
    assert not holds(memory, world.TOKEN.encode())


def test_a_secrets_host_is_opened_by_name_and_by_proxy_and_its_other_ports_stay_as_they_are(launch):
    env = {"KEY": KEY, "CURL_CA_BUNDLE": str(FOLDER / "mock-ca.pem")}
    kernel = launch(secrets="KEY=api.example", env=env)
    kernel.run(TOOLS)

    def curl(options, kernel=kernel):
        return kernel.run(f'!curl -sS -u "me:$KEY" {options} 2>&1').stdout

    assert "known" in curl("https://api.example/who")
    assert "known" in curl("-x 127.0.0.54:13128 https://api.example/who")
    assert "Host names another" in curl("-H 'Host: www.example' https://api.example/who")
    assert "unrecognized name" in curl("--connect-to ::api.example: https://www.example/who")
    assert curl("--resolve api.example:443:192.31.196.9 -w '%{{http_code}}' https://api.example/who") == "401"
    assert "not a package" in curl("http://api.example/admin") and kernel.value("echo('api.example', 5432)")
    assert "Could not resolve" in curl(
        "https://api.example/who", launch(secrets="KEY=api.example", env=env, network="none")
    )


CLIENTS = {
    "requests": "requests.get(url, headers=bearer).json()['name']",
    "httpx": "httpx.get(url, auth=('me', key)).json()['name']",
    "aiohttp": "async with aiohttp.request('GET', url, headers=bearer) as reply: print(await reply.text())",
    "wget": "!wget -qO- --header 'Authorization: Bearer {key}' {url}",
    "node": "!node -e 'fetch(process.argv[1], {headers: {authorization: process.env.HF_TOKEN}})"
    ".then(r => r.text()).then(console.log)' https://api.example/who",
    "hf": "huggingface_hub.whoami()",
}


@pytest.mark.filterwarnings("ignore:This sandbox runs under")
def test_clients_work_unchanged(monkeypatch):
    monkeypatch.setenv("CURL_CA_BUNDLE", str(FOLDER / "mock-ca.pem"))
    names = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "HF_TOKEN")
    secrets = {name: {"value": KEY, "hosts": ["api.example"]} for name in names}
    envs = dict.fromkeys(("ANTHROPIC_BASE_URL", "HF_ENDPOINT"), "https://api.example")
    envs["OPENAI_BASE_URL"] = "https://api.example/v1"
    with Sandbox.create("clients", 0, envs=envs, secrets=secrets) as box:

        def said(code):
            run = box.run_code(code, timeout=900)
            assert not run.error, run.error.traceback
            return "".join([*run.logs.stdout, run.text or ""])

        said("import os, aiohttp, anthropic, httpx, huggingface_hub, openai, requests")
        said(
            "key, url = os.environ['HF_TOKEN'], 'https://api.example/who'; bearer = {'Authorization': f'Bearer {key}'}"
        )
        assert [name for name, code in CLIENTS.items() if "known" not in said(code)] == []
        assert COMMIT in said("!git ls-remote https://me:$HF_TOKEN@api.example/repo")
        assert said("os.path.getsize(huggingface_hub.hf_hub_download('a/b', 'c.bin'))") == str(len(LARGE))
        streams = {
            "openai.OpenAI().chat.completions.create": "choices[0].delta.content",
            "huggingface_hub.InferenceClient(url[:-3] + 'v1').chat_completion": "choices[0].delta.content",
            "anthropic.Anthropic().messages.create": "delta.text",
        }
        for call, part in streams.items():
            events = f"{call}(model='m', messages=[], max_tokens=9, stream=True)"
            loop = f"for event in {events}: print(event.{part}); requests.get('https://api.example/next')"
            assert said(loop) == "one\ntwo\n"


def holds(sparse_file, text):
    with sparse_file.open("rb", buffering=0) as file:
        end = 0
        while True:
            try:
                start = os.lseek(file.fileno(), end, os.SEEK_DATA)
            except OSError:
                return False
            end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            if text in os.pread(file.fileno(), end - start, start):
                return True


def test_a_gateway_that_fails_leaves_only_the_proxy(launch, tmp_path):
    (tmp_path / "nft").write_text("#!/bin/sh\necho no nf_tables here; exit 1\n")
    (tmp_path / "nft").chmod(0o755)
    kernel = launch(env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    kernel.run(TOOLS)
    assert kernel.value("echo('10.9.0.9', 5432), echo('192.31.196.9', 5432)") == (False, False)
    assert kernel.value("tunnel('10.9.0.9', 5432), tunnel('192.31.196.9', 5432)") == (403, 200)
    assert "no nf_tables here" in kernel.run("%vm").shown
    assert "proxy = " in kernel.value("open('/etc/xdg/pip/pip.conf').read()")


def test_saves_a_machine_with_a_card(launch):
    kernel = launch(snapshot_scope="card")
    kernel.run(TOOLS)
    kernel.run("%snapshot card")
    kernel.remove_snapshots = lambda: None


def only_the_proxy_leads_out(kernel, port):
    assert kernel.value(f"[echo(*target) for target in {[*PUBLIC, *PRIVATE]}]") == [False] * 8
    targets = [*PUBLIC, *PRIVATE, *of_the_host(port)]
    assert kernel.value(f"[target for target in {targets} if tunnel(*target) != 403]") == PUBLIC
    kernel.run("import urllib.request")
    assert kernel.value("urllib.request.urlopen('http://www.example/admin').read()") == b"not a package"


def test_without_tun_a_machine_with_a_card_loads_and_pip_uses_the_proxy(launch, port, home):
    (finding,) = checks.checks(home)
    assert not finding.ok and "/dev/net/tun" in finding.cure and jail_checks.checks(home)[0].ok
    kernel = launch(snapshot_scope="card", env={"PIP_INDEX_URL": "http://mirror.corp/simple"})
    assert "/dev/net/tun" in kernel.run("pass").stderr
    kernel.run("%restore card")
    only_the_proxy_leads_out(kernel, port)
    assert (
        "Would install tiny"
        in kernel.run(
            "%pip install --dry-run --no-index http://mirror.corp/files/tiny-1.0-py3-none-any.whl", 300
        ).stdout
    )
    assert launch().run("pass").stderr == ""


def test_without_namespaces_a_kernel_starts_says_so_and_is_no_more_open(launch, port, home):
    assert "Landlock" in jail_checks.checks(home)[0].detail
    kernel = launch()
    assert "user namespaces" in kernel.run(TOOLS).stderr
    assert re.search(r"Jail +Landlock and seccomp, because", kernel.run("%vm").shown)
    for cell in ("x = 1", "%snapshot one", "x = 2", "%restore one", "%%fork 2\nx + fork_index"):
        kernel.run(cell)
    assert kernel.value("[run.value for run in forks]") == [1, 2]
    only_the_proxy_leads_out(kernel, port)
    closed = launch(network="none")
    assert closed.run(TOOLS).stderr == ""
    assert closed.value("echo('192.31.196.9', 5432), tunnel('192.31.196.9', 5432)") == (False, 403)
