"""What E2B's clients find after their sandbox's timeout, and after their server's end."""

import os
import socket

import e2b
import pytest
from e2b_code_interpreter import Sandbox
from server.running import KEY, Server, until

pytestmark = pytest.mark.full

DEAF = """
import os, signal, time
signal.signal(2, signal.SIG_IGN); y = 2; print(flush=True)
while not os.path.exists("/tmp/go"): time.sleep(0.1)
"""


def test_a_timeout_pauses_even_a_stuck_sandbox_and_the_next_request_wakes_it(e2b_env):
    with Sandbox.create(
        "default", timeout=900, lifecycle={"on_timeout": "pause", "auto_resume": True}
    ) as box:
        box.run_code("x = 1")
        stuck = box.create_code_context()
        run = box.run_code(DEAF, context=stuck, on_stdout=lambda _: box.set_timeout(1))
        assert "is paused" in run.error.value
        until(lambda: box.get_info().state == e2b.SandboxState.PAUSED)
        assert box.run_code("x").text == "1" and box.get_info().state == e2b.SandboxState.RUNNING
        box.files.write("/tmp/go", "")
        assert box.run_code("y", context=stuck).text == "2"


def test_clients_go_on_after_a_stop_and_are_told_what_a_kill_cost(template):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    flags = "--port", str(port), "--name", f"restarts-{os.urandom(4).hex()}"
    options = {"api_key": KEY, "api_url": url, "sandbox_url": url}
    with Server(*flags, "--pause-on-stop"):
        box, asleep = (Sandbox.create("default", timeout=3000, **options) for _ in range(2))
        box.run_code("x = 'before the stop'")
        job = box.commands.run("sleep 7777", background=True, timeout=0).pid
        asleep.pause()

    with Server(*flags, "--pause-on-stop") as server:
        assert box.run_code("x").text == "before the stop" and box.commands.list()[0].pid == job
        assert not asleep.is_running() and asleep.kill()
        logged = [entry["text"] for entry in server.http.get(f"/sandboxes/{box.sandbox_id}/logs").json()]
        assert logged[0] == "x = 'before the stop'" and logged[-3:] == [
            "It was paused.",
            "It was woken.",
            "x",
        ]
        box.run_code("x = 'in the snapshot'")
        saved = box.create_snapshot()
        box.run_code("x = 'lost'")
        unsaved = Sandbox.create("default", **options)
        server.kill()

    with Server(*flags, "--pause-on-stop"):
        box.connect()
        with pytest.raises(e2b.SandboxException, match="went back to its pause or snapshot"):
            box.files.list("/tmp")
        assert box.files.exists("/tmp")
        run = box.run_code("x")
        assert run.text == "in the snapshot" and "went back" in "".join(run.logs.stderr)
        with pytest.raises(e2b.SandboxNotFoundException):
            unsaved.connect()
        assert box.kill() and Sandbox.delete_snapshot(saved.snapshot_id, **options)
