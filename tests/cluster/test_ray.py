"""Forks on a real Ray cluster: two nodes, each with a home of its own, apart from the kernel's."""

import json
import os
import signal
import subprocess
import sys
import uuid

import psutil
import pytest
from cluster.ray_cluster import Cluster, seed, until
from keys.mock_api import KEY
from notebook_kernel import NotebookKernel

from zeish_kernel.base.deadlines import patience
from zeish_kernel.images import catalog
from zeish_kernel.machine import folders
from zeish_kernel.store.store import Store

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("ray")]
NODES = ("head", "other")


@pytest.fixture(scope="module")
def cluster(home, template):
    cluster = Cluster(home.folder("cache") / f"cluster-{uuid.uuid4().hex[:8]}")
    try:
        seed(cluster.home("head"), catalog.by_id(home, template.manifest.platform.image))
        for name in NODES:
            cluster.start(name, cpus=1, SECRET="the node's own")
        yield cluster
    finally:
        cluster.stop()


def start_kernel(cluster, folder):
    settings = {"autosnapshot": "off", "snapshot_scope": f"test-{uuid.uuid4().hex}", "envs": "COLOUR,SECRET"}
    sockets = {"transport": "ipc", "ip": str(folder / "k")}
    kernel = NotebookKernel(folder, None, {**cluster.env, "COLOUR": "teal"}, settings, sockets)
    kernel.manager.kernel_spec.argv = [*cluster.enter, *kernel.manager.kernel_spec.argv]
    return kernel.start()


@pytest.fixture(scope="module")
def kernel(cluster, tmp_path_factory):
    """It has forked once on both nodes."""
    kernel = start_kernel(cluster, tmp_path_factory.mktemp("ray"))
    try:
        kernel.run("import os, time\ndata = os.urandom(24 << 20)")
        request = fork_on_both(kernel, cluster, seconds=240)
        kernel.manager.interrupt_kernel()
        kernel.wait(request)
        yield kernel
    finally:
        kernel.stop()
        kernel.remove_snapshots()


def fork_on_both(kernel, cluster, count=2, seconds=60):
    """Returns once a clone sleeps on each node."""
    body = "try:\n    print('asleep', flush=True); [time.sleep(1) for _ in range(9999)]\nfinally:\n    print('woken')"
    request = kernel.send(f"%%fork --on ray {count}\n{body}")
    kernel.until(
        lambda m: (
            m["parent_header"].get("msg_id") == request
            and (m["msg_type"] == "error" or said(kernel, request).count("asleep") == 2)
        ),
        seconds,
    )
    assert [len(machines(cluster, name)) for name in NODES] == [1, 1], said(kernel, request)
    return request


def said(kernel, request):
    ours = (m["content"] for m in kernel.heard if m["parent_header"].get("msg_id") == request)
    return "".join(content.get("text", content.get("evalue", "")) for content in ours)


def machines(cluster, name):
    return [record for _, record in folders.running(cluster.home(name))]


def leftovers(cluster, name):
    home = cluster.home(name)
    return [
        *folders.parent(home).glob("[!.]*"),
        *home.path.glob("cluster/*/*"),
        *(path for path in home.path.glob("store/owners/*/*") if path.suffix != ".pin"),
    ]


def rows(home, query):
    with Store(home) as store:
        return store.db.connection.execute(query).fetchall()


BODY = """%%fork --on ray --into runs --timeout {timeout} n in range(4)
print('out', n); display({{'text/html': '<b>hi</b>'}}, raw=True)
if n == 1: raise ValueError('odd')
if n == 2: time.sleep(9999)
n * n, len(data), os.environ.get('COLOUR'), os.environ.get('SECRET')
"""


def test_results_output_errors_and_timeouts_are_as_they_are_locally(kernel, cluster):
    run = kernel.run(BODY.format(timeout=patience(4)))
    assert kernel.value("[run.error and run.error.name for run in runs]") == [
        None,
        "ValueError",
        "TimeoutError",
        None,
    ]
    assert kernel.value("[run.value for run in runs if run.ok]") == [
        (n, 24 << 20, "teal", None) for n in (0, 9)
    ]
    assert kernel.value("[run.stdout for run in runs]") == [f"out {n}\n" for n in range(4)]
    assert kernel.value("runs[0].results[0]") == {"text/html": "<b>hi</b>"}
    assert sorted(run.stdout.splitlines()) == [f"[{n}] out {n}" for n in range(4)]
    assert "ValueError: odd" in run.stderr and run.of("update_display_data")
    assert len(kernel.machines()) == 1


def test_a_second_fork_moves_only_its_layer_and_an_interrupt_leaves_nothing(kernel, cluster, template):
    assert catalog.by_id(cluster.home("other"), template.manifest.platform.image)
    query = "SELECT id, bytes FROM layers WHERE kind = 'memory'"
    before = {name: dict(rows(cluster.home(name), query)) for name in NODES}
    kernel.run("small = 1")
    request = fork_on_both(kernel, cluster, count=3)
    for name in NODES:
        (new,) = [size for id, size in rows(cluster.home(name), query) if id not in before[name]]
        assert new < 24 << 20 < sum(before[name].values())

    vmms = [record.vmm_pid for name in NODES for record in machines(cluster, name)]
    kernel.manager.interrupt_kernel()
    run = kernel.wait(request)
    assert run.reply["ename"] == "KeyboardInterrupt" and run.stdout.count("woken") == 2
    assert kernel.value("[run.error.name for run in forks]") == ["KeyboardInterrupt"] * 3
    assert not any(map(psutil.pid_exists, vmms))
    until(lambda: not leftovers(cluster, "head") and not leftovers(cluster, "other"))


def test_a_kept_clone_comes_home_when_it_is_restored(kernel, cluster):
    def away():
        query = f"SELECT disk = '' FROM nodes JOIN refs ON node = id WHERE scope = '{scope}' ORDER BY name"
        return [row[0] for row in rows(kernel.home, query.replace("ORDER", "AND kind = 'kept' ORDER"))]

    scope = kernel.settings["snapshot_scope"]
    kernel.run(
        "%%fork --on ray --keep --into runs n in [2, 3]\nsquare = n * n\nopen('/root/n', 'w').write(str(n))"
    )
    assert away() == [True, True]
    assert kernel.value("runs[1].snapshot") in kernel.run("%snapshots").shown
    kernel.run("%restore {runs[1].snapshot}")
    assert away() == [True, False]
    assert kernel.value("square, open('/root/n').read(), len(data), len(runs)") == (9, "3", 24 << 20, 2)
    kernel.run("%%fork --on ray --from {runs[0].snapshot}\nsquare")
    assert kernel.value("forks[0].value") == 4
    assert not any(rows(cluster.home(name), "SELECT 1 FROM refs WHERE kind = 'kept'") for name in NODES)


def test_nodes_that_cannot_load_the_snapshot_are_passed_over(kernel, cluster):
    try:
        cluster.settings_file("other").write_text('vmm = "firecracker"')
        run = kernel.run("%%fork --on ray\n7")
        assert "Passed over node other" in run.stdout + run.stderr and kernel.value("forks[0].value") == 7
        cluster.settings_file("head").write_text('vmm = "firecracker"')
        run = kernel.attempt("%%fork --on ray\n7")
        assert "No node of the Ray cluster" in run.error and "allows only Firecracker" in run.error
    finally:
        for name in NODES:
            cluster.settings_file(name).unlink(missing_ok=True)


def test_collect_brings_a_clones_files_to_the_notebook(kernel, cluster):
    kernel.run("%%fork --on ray --collect *.txt\nopen('made.txt', 'w').write('far away')")
    assert kernel.value("forks[0].error and str(forks[0].error), forks[0].snapshot") == (None, None)
    assert [path.read_text() for path in kernel.cwd.glob("zeish-out/**/fork-0/made.txt")] == ["far away"]
    assert not any(rows(cluster.home(name), "SELECT 1 FROM refs WHERE kind = 'kept'") for name in NODES)


MAP = """
import json, socket, sys, threading
from zeish_kernel import Sandbox

servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
ports = [server.getsockname()[1] for server in servers]
with Sandbox.create(network=[f"127.0.0.1:{ports[0]}"]) as box:
    box.run_code("import socket")
    code = "print(item); s = socket.create_connection(('127.0.0.1', item)); s.sendall(b'hi'); s.recv(2)"
    threading.Thread(target=lambda: (peer := servers[0].accept()[0]).sendall(peer.recv(2)), daemon=True).start()
    runs = box.map(code, ports, on="ray")
assert ["".join(run.logs.stdout) for run in runs] == [f"{port}\\n" for port in ports]
assert "ray" not in sys.modules
print(json.dumps([run.error.name if run.error else run.text for run in runs]))
"""


def test_the_sdk_maps_on_ray_under_its_own_network_policy(cluster, tmp_path):
    # A module that a guest could have written into the working folder must not be imported anywhere.
    (tmp_path / "zstandard.py").write_text("raise SystemExit('imported from the working folder')")
    done = subprocess.run(
        [*cluster.enter, sys.executable, "-P", "-c", MAP],
        env={**os.environ, **cluster.env},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=patience(180),
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["b'hi'", "ConnectionRefusedError"]


KEYED = """
import json, os, pathlib, sys
from keys.mock_api import KEY, MockApi
from zeish_kernel import Sandbox

ASK = '''
import os, urllib.request as web
def ask(url):
    request = web.Request(url, headers={"Authorization": "Bearer " + os.environ["KEY"]})
    return web.urlopen(request).read().decode()
'''
with MockApi(pathlib.Path.cwd(), "127.0.0.1", tls=False) as api:
    with Sandbox.create(network=[api.host], secrets={"KEY": {"value": KEY, "hosts": [api.host]}}) as box:
        box.run_code(ASK)
        runs = box.map("ask(item)", [f"{api.url}/who", f"{api.url}/echo"], on="ray")
        log = [entry.text for entry in box.get_logs() if entry.kind == "secret"]
print(json.dumps([[run.error.value if run.error else run.text for run in runs], log]))
"""


def test_clones_on_ray_use_a_secret_that_no_node_stores(cluster, tmp_path):
    done = subprocess.run(
        [*cluster.enter, sys.executable, "-P", "-c", KEYED],
        env={**os.environ, **cluster.env, "PYTHONPATH": os.pathsep.join(sys.path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=patience(180),
    )
    assert done.returncode == 0, done.stderr
    (who, echo), log = json.loads(done.stdout)
    assert "known" in who and "zeish-placeholder-KEY" in echo and KEY not in done.stdout
    assert log and all(line.startswith("KEY went to 127.0.0.1:") for line in log)
    found = subprocess.run(
        ["grep", "-rlF", KEY, cluster.folder, cluster.env["RAY_TMPDIR"]], stdout=subprocess.PIPE
    )
    assert found.stdout == b""


def test_nothing_is_left_when_the_driver_is_killed(kernel, cluster, tmp_path):
    nodes = {name: set(rows(cluster.home(name), "SELECT id FROM nodes")) for name in NODES}
    agents = {name: set(cluster.home(name).path.glob("cluster/*")) for name in NODES}
    doomed = start_kernel(cluster, tmp_path)
    try:
        doomed.run("import time")
        fork_on_both(doomed, cluster)
        vmms = [record.vmm_pid for name in NODES for record in machines(cluster, name)]
        os.kill(doomed.pid, signal.SIGKILL)
        until(lambda: not any(map(psutil.pid_exists, vmms)))
        for name in NODES:
            home = cluster.home(name)
            until(lambda name=name: not leftovers(cluster, name))
            until(lambda name=name, home=home: set(rows(home, "SELECT id FROM nodes")) <= nodes[name])
            # An earlier driver's node agent may have gone meanwhile too.
            assert set(home.path.glob("cluster/*")) <= agents[name]
    finally:
        doomed.stop()


def test_a_dead_nodes_items_run_again_and_arrive_once(kernel, cluster):
    """It is last, as it leaves the cluster with one node."""
    request = kernel.send("%%fork --on ray n in range(4)\nprint('begun', flush=True); time.sleep(2); n")
    kernel.until_printed(request, "begun")
    until(lambda: machines(cluster, "other"))
    cluster.kill("other")
    run = kernel.wait(request)
    assert kernel.value("[(run.value, run.stdout) for run in forks]") == [(n, "begun\n") for n in range(4)]
    assert run.status == "ok" and "was lost" in run.stdout + run.stderr
