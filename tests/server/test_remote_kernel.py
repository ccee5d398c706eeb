"""The ordinary kernelspec, with ZEISH_API_URL set."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from forwarded import SERVER, Link
from provisioner.client_messages import panel
from server.running import KEY, Server, until

from zeish_kernel import kernelspec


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
    assert machines(server) == 1

    for code in ("%snapshot base", "x = 2", "%restore base"):
        assert kernel.run(code).status == "ok"
    assert kernel.run("print(x)").stdout == "1\n"
    shown = kernel.run("display({'text/html': '<b>a</b><script>b()</script>'}, raw=True)")
    assert "<script>" not in shown.of("display_data")[0]["data"]["text/html"]
    assert ["base"] in [step["names"] for step in panel(kernel, "watch")["steps"]]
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


@pytest.mark.full
@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_a_client_without_linux_has_its_files_data_and_ports(server, launch, tmp_path, platform):
    python = [sys.executable, "-P", str(Path(__file__).with_name("without_linux.py")), platform]
    install = [*python, "zeish_kernel", "install", "--name", platform, "--prefix", tmp_path]
    subprocess.run(install, env={**os.environ, **server.env}, check=True)
    spec = json.loads((tmp_path / f"share/jupyter/kernels/{platform}/kernel.json").read_text())
    spec["argv"][:3] = python
    kernelspec.install(platform, spec)
    big, root, disk = os.urandom(3 << 20), tmp_path / "project", tmp_path / "disk"
    for path, content in {root / "big.bin": big, root / "own.csv": b"hers", disk / "far.csv": b"far"}.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    (root / ".env").write_text("WORD=mine")
    (root / "data").symlink_to(disk)
    settings = {"data_folders": disk, "env_file": ".env", "manager": {"kernel_name": platform}}
    kernel = launch(cwd=root, env=server.env, **settings)

    run = kernel.run(
        "import os; from pathlib import Path as P\n"
        "P('copy.dat').write_bytes(P('big.bin').read_bytes()); P('own.csv').write_text('changed')\n"
        "P('a.csv').write_text(P('data/far.csv').read_text() + os.environ['WORD']); assert not P('.env').exists()"
    )
    assert "zeish-out/console/: own.csv" in run.stderr
    assert [(root / name).read_bytes() for name in ("copy.dat", "own.csv", "a.csv")] == [
        big,
        b"hers",
        b"farmine",
    ]
    link = Link(kernel)
    kernel.run(f"{SERVER}\n%snapshot serving")
    kernel.run("P('a.csv').write_text('later')")
    assert "Taken back on the host: a.csv" in kernel.run("%restore serving").stderr
    assert (root / "a.csv").read_text() == "farmine"
    assert (link.ask().text, asyncio.run(link.echo("hello"))) == ("first None", "first hello")
    kernel.run("%%fork --collect *.txt\nP('made.txt').write_text(P('data/far.csv').read_text())")
    assert (root / "zeish-out/console/fork-0/made.txt").read_text() == "far"
    assert "workspace" in kernel.attempt("%upload .env").error
    assert "this host" in kernel.attempt("%vm keep").error
    kernel.run("%snapshots rm serving\nimport atexit; atexit.register(P('last.txt').write_text, 'word')")
    kernel.stop()
    assert (root / "last.txt").read_text() == "word"


def test_a_refusal_shows_in_each_cell(server, launch):
    wrong = launch(env={**server.env, "ZEISH_API_KEY": "wrong"})
    assert "ZEISH_API_KEY" in wrong.attempt("1").error
    wider = launch(env=server.env, network="localhost:5432")
    assert "doesn't admit" in wider.attempt("1").error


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


class Cable:
    """Carries connections to a server on loopback. While it is out, what is under way is lost."""

    def __init__(self, server):
        self._port, self._ends, self.is_in = int(server.url.rpartition(":")[2]), [], True
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.env = {**server.env, "ZEISH_API_URL": f"http://127.0.0.1:{self._listener.getsockname()[1]}"}
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            near = self._listener.accept()[0]
            if not self.is_in:
                near.close()
                continue
            self._ends += (far := socket.create_connection(("127.0.0.1", self._port)), near)
            for ends in ((near, far), (far, near)):
                threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self.is_in:
                    target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def pull(self):
        self.is_in = False
        time.sleep(0.5)
        while self._ends:
            with self._ends.pop() as end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


COUNTING = """
import time
for n in range(60):
    print(n, flush=True); time.sleep(0.1)
open('result.txt', 'w').write('done')
"""


@pytest.mark.full
def test_a_cell_goes_on_while_its_client_is_away_and_none_of_its_output_is_lost(server, launch):
    cable = Cable(server)
    kernel = launch(env=cable.env, autosnapshot="auto", hibernate_after="3s")
    request, behind = kernel.send(COUNTING), kernel.send("print(n)")
    kernel.until_printed(request, "3")
    for seconds in (0, 8):
        cable.pull()
        time.sleep(seconds)
        cable.is_in = True
        time.sleep(1)
    assert kernel.wait(request).stdout.split() == list(map(str, range(60)))
    assert kernel.wait(behind).stdout == "59\n" and (kernel.cwd / "result.txt").read_text() == "done"
    until(lambda: panel(kernel, "status")["asleep"])
    cells = [{"id": "", "code": code} for code in (COUNTING, "print(n)")]
    assert panel(kernel, "skip", cells=cells)["done"] == "Skipped cells 1 to 2. Nothing has changed."
    (kernel.cwd / "result.txt").unlink()
    assert "result.txt is no longer" in panel(kernel, "skip", cells=cells)["done"]


@pytest.mark.full
def test_after_its_time_alone_a_kernel_saves_itself_and_ends(launch):
    with Server("--kernel-timeout", "8s") as server:
        cable = Cable(server)
        kernel = launch(env=cable.env, resume="ask")
        kernel.until_printed(kernel.send(COUNTING + "time.sleep(1000)"), "30")
        cable.pull()
        until(lambda: machines(server) == 0)
        cable.is_in = True
        until(lambda: not kernel.manager.is_alive())
        kernel.restart(now=True)
        assert "%resume continues" in kernel.run("1").shown
        assert (kernel.cwd / "result.txt").read_text() == "done"
        assert kernel.run("%resume").stderr == "" and kernel.run("print(n)").stdout == "59\n"
        assert [path.name for path in kernel.cwd.glob("*.txt")] == ["result.txt"]
        kernel.stop()
