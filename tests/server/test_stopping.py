"""What a server's end does to its sandboxes, under the default flags."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from server.running import Server, new_name, until

from zeish_kernel import InvalidArgumentException, Sandbox, WentBackException

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")
AS_SYSTEMD = """
import os, sys
os.dup2(int(sys.argv[1]), 3)
os.execve(sys.argv[2], sys.argv[2:], {**os.environ, "LISTEN_PID": str(os.getpid()), "LISTEN_FDS": "1"})
"""


@pytest.fixture
def start(template):
    """Starts servers of one name, on a socket that outlasts them."""
    with socket.create_server(("127.0.0.1", 0)) as held:
        name, prefix = new_name(), [sys.executable, "-c", AS_SYSTEMD, str(held.fileno())]
        yield lambda *flags: Server("--name", name, *flags, defaults=True, prefix=prefix, fds=[held.fileno()])


def test_a_sigterm_to_every_process_loses_nothing(start):
    with ThreadPoolExecutor() as pool:
        with start("--snapshot-quota", "1M") as server:
            box = Sandbox.create(timeout=0, **server.access)
            box.commands.run("sleep 7777", background=True, timeout=0)
            running = pool.submit(
                box.run_code, "open('/tmp/began', 'w'); import time; time.sleep(1); x = 1; x"
            )
            until(lambda: box.files.exists("/tmp/began"))
            for process in psutil.Process(server.process.pid).children(recursive=True):
                os.kill(process.pid, signal.SIGTERM)
        assert running.result().text == "1"
        waiting = pool.submit(box.run_code, "x")
        with start():
            assert (waiting.result().text, waiting.result().logs.stderr) == ("1", [])
    with start():
        until(lambda: box.get_info().state == "running")  # nobody has asked for it
        assert [one.args[-1] for one in box.commands.list()] == ["sleep 7777"] and box.kill()


@pytest.mark.full
def test_one_that_went_back_says_so_on_its_next_call_of_any_kind(start):
    with start() as server:
        box = Sandbox.create(timeout=0, **server.access)
        box.files.write("/tmp/file", "old")
        box.pause()
        box.connect()
    for call in (lambda: box.files.read("/tmp/file"), lambda: box.commands.run("cat /tmp/file").stdout):
        with start() as server:
            box.files.write("/tmp/file", "new")
            server.kill()
        with start():  # it remembers across a stop
            assert box.get_info().state == "paused" and box.get_metrics()
        with start():
            with pytest.raises(WentBackException, match=r"went back to its pause.*repeat this call"):
                call()
            assert call() == "old"
    with start():
        assert box.files.read("/tmp/file") == "old" and box.kill()


@pytest.mark.full
def test_a_wake_that_must_boot_holds_up_no_other(start):
    with start() as server, ThreadPoolExecutor() as pool:
        slow, quick, doomed = (Sandbox.create(timeout=0, **server.access) for _ in range(3))
        slow.pause(keep_memory=False)
        assert quick.pause() and doomed.pause()
        booting = pool.submit(slow.connect)
        until(lambda: server.http.get("/usage").json()["machines"])
        assert doomed.kill() and quick.connect().run_code("1").text == "1" and not booting.done()
        assert booting.result().kill() and quick.kill()


@pytest.mark.full
def test_a_stop_costs_no_stuck_cell_its_variables_and_no_sandbox_its_life(start):
    with ThreadPoolExecutor() as pool, start() as server:
        stuck, brief = (Sandbox.create(timeout=0, network="internet", **server.access) for _ in range(2))
        stuck.run_code("import ctypes; x = 1")
        stuck.commands.run("mkfifo /tmp/pipe")
        # It holds the GIL, and libc goes on waiting after a signal.
        code = "ctypes.PyDLL(None).system(b'touch /tmp/began; cat /tmp/pipe'); x = 2"
        running = pool.submit(stuck.run_code, code, timeout=0)
        until(lambda: stuck.files.exists("/tmp/began"))
        stuck.commands.run("pkill -STOP -x cat")  # or the interrupt would end it
        brief.set_timeout(3)
    assert running.exception()
    with start("--network", "none"):
        assert brief.run_code("1").text == "1" and brief.kill()
        stuck.commands.run("pkill -KILL -x cat")
        assert stuck.run_code("x").text in ("1", "2") and not stuck.get_info().went_back_to
        stuck.pause()
    with start("--max-memory", "1G"):
        with pytest.raises(InvalidArgumentException, match="allows `memory` up to 1 GiB"):
            stuck.connect()
        assert stuck.kill()


def test_systemd_takes_the_units_in_the_docs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/operating.md").read_text()
    units = dict(re.findall(r"```ini\n# /etc/systemd/system/(\S+)\n(.*?)```", page, re.DOTALL))
    for name, text in units.items():
        (tmp_path / name).write_text(text.replace("/opt/zeish", sys.prefix))
    done = subprocess.run(
        ["systemd-analyze", "verify", *(tmp_path / name for name in units)], capture_output=True
    )
    assert len(units) == 2 and (done.returncode, done.stdout + done.stderr) == (0, b"")
