"""The ordinary kernelspec, with ZEISH_API_URL set."""

import subprocess
import sys

import pytest
from server.running import KEY, Server, until


@pytest.fixture(scope="module")
def server(template):
    with Server(env={"SERVER_SECRET": "only-the-servers"}) as server:
        yield server


def machines(server):
    (line,) = (
        line
        for line in server.http.get(f"{server.url}/metrics").iter_lines()
        if line.startswith("zeish_machines")
    )
    return float(line.split()[1])


def test_a_kernel_runs_on_the_server(server, launch):
    kernel = launch(env={**server.env, "MINE": "the-clients"}, envs="MINE,SERVER_SECRET")
    first = kernel.run("import os, time; x = 1; print(os.environ)")
    assert (
        "the-clients" in first.stdout and "only-the-servers" not in first.stdout and KEY not in first.stdout
    )
    assert "files beside the notebook are not in it" in first.stderr and machines(server) == 1

    for code in ("%snapshot base", "x = 2", "%restore base"):
        assert kernel.run(code).status == "ok"
    assert kernel.run("print(x)").stdout == "1\n"
    shown = kernel.run("display({'text/html': '<b>a</b><script>b()</script>'}, raw=True)")
    assert "<script>" not in shown.of("display_data")[0]["data"]["text/html"]
    assert kernel.run("%snapshots rm base").status == "ok"

    request = kernel.client.execute("print('asleep', flush=True); [time.sleep(1) for _ in range(10_000)]")
    while kernel.client.get_iopub_msg(timeout=240)["msg_type"] != "stream":
        pass
    kernel.manager.interrupt_kernel()
    while (reply := kernel.client.get_shell_msg(timeout=240))["parent_header"]["msg_id"] != request:
        pass
    assert reply["content"]["ename"] == "KeyboardInterrupt"

    kernel.run("!echo kept > note")
    kernel.restart()
    assert kernel.run("print(open('note').read(), 'x' in dir())").stdout == "kept\n False\n"
    kernel.stop()
    until(lambda: machines(server) == 0)


def test_a_refusal_shows_in_each_cell(server, launch):
    wrong = launch(env={**server.env, "ZEISH_API_KEY": "wrong"})
    assert "ZEISH_API_KEY" in wrong.attempt("1").error
    wider = launch(env=server.env, network="db.example:5432")
    assert "doesn't list" in wider.attempt("1").error


def test_the_remote_path_needs_nothing_of_linux(server):
    code = f"""
import os, select, socket, sys, asyncio, httpx, tornado.websocket, zmq, pydantic, jupyter_client
for module, names in ((os, "eventfd pidfd_open memfd_create sched_getaffinity copy_file_range O_TMPFILE O_PATH"),
                      (socket, "AF_VSOCK AF_NETLINK SO_PEERCRED")):
    for name in names.split():
        vars(module).pop(name, None)
sys.platform, sys.modules["pyroute2"] = "darwin", None
import zeish_provisioner.relay, zeish_provisioner.remote, zeish_provisioner.provisioner
from zeish_kernel import Sandbox
with Sandbox.create(**{server.access!r}) as box:
    print(box.run_code("6 * 7").text)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "42\n"
