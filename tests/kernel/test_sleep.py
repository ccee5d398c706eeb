"""An idle kernel ends its VMM, and no client can tell."""

import os
import signal
import time

import pytest
from provisioner.client_messages import control, panel, send
from server.running import until


def until_asleep(kernel):
    until(lambda: not kernel.machines() and panel(kernel, "status")["asleep"])


def test_it_sleeps_once_nothing_can_act_and_wakes_as_it_was(launch):
    kernel = launch(hibernate_after="1s", autosnapshot="auto", envs="MODE=set")
    kernel.run(
        "import os, random, threading; x = 1; os.environ['MODE'] = 'changed'; state = random.getstate()\n"
        "threading.Timer(4, lambda: open('late.txt', 'w').write('done')).start()"
    )
    kernel.run("%snapshots")
    until_asleep(kernel)
    assert (kernel.cwd / "late.txt").read_text() == "done"
    (kernel.cwd / "new.txt").write_text("meanwhile")
    heard = len(kernel.heard)
    run = kernel.run(
        "print(x, os.environ['MODE'], state == random.getstate(), open('new.txt').read()); x = 2"
    )
    assert (run.stdout, run.stderr, run.reply["execution_count"]) == ("1 changed True meanwhile\n", "", 3)
    assert kernel.heard[heard:] == run.messages
    until_asleep(kernel)
    kernel.run("%undo")
    assert kernel.value("x") == 1


AWAKE = {
    "the process sleep": ("import subprocess; p = subprocess.Popen(['sleep', '999'])", "p.kill(); p.wait()"),
    "a thread": (
        "import threading; e = threading.Event(); threading.Thread(target=e.wait, args=[999]).start()",
        "e.set()",
    ),
    "a timer": ("import asyncio; task = asyncio.create_task(asyncio.sleep(999))", "task.cancel()"),
    "a connection": ("import socket; server = socket.create_server(('127.0.0.1', 0))", "server.close()"),
}
IDLE_WORKERS = """
import concurrent.futures, ipywidgets, multiprocessing.resource_tracker, numpy, pandas, signal, tqdm
pandas.DataFrame({'a': [1]}).to_parquet('/tmp/a'); pandas.read_parquet('/tmp/a'); list(tqdm.trange(3))
(pool := concurrent.futures.ThreadPoolExecutor()).submit(int); multiprocessing.resource_tracker.ensure_running()
slider = ipywidgets.IntSlider()
"""


@pytest.mark.full
def test_what_might_act_keeps_it_awake_and_idle_workers_do_not(launch):
    kernel = launch(hibernate_after="1s", env={"ZEISH_PATIENCE": "1"})  # a start has its 25 s behind it
    subshell = control(kernel, "create_subshell_request")["subshell_id"]
    for what, (start, stop) in [
        *AWAKE.items(),
        ("a timer", ("import signal; signal.alarm(999)", "signal.alarm(0)")),
    ]:
        kernel.run(start)
        machine = kernel.machine()
        time.sleep(5)
        assert f"kept awake by {what}" in kernel.run("%vm").shown and kernel.machine() == machine
        kernel.run(stop)
        until_asleep(kernel)
    info = kernel.client.kernel_info(reply=True, timeout=600)["content"]
    assert info["implementation"] == "ipython"
    kernel.run(IDLE_WORKERS)
    comm = kernel.value("slider.model_id")
    until_asleep(kernel)
    data = {"method": "update", "state": {"value": 7}}
    send(kernel, "comm_msg", {"comm_id": comm, "data": data}, subshell=subshell)
    until(lambda: kernel.value("slider.value") == 7)


@pytest.mark.full
def test_a_sleeping_kernel_is_read_restarted_killed_and_shut_down_like_any(launch):
    kernel = launch(hibernate_after="1s", autosnapshot="auto", resume="ask")
    kernel.run("x = 1; open('a.txt', 'w').write('first')")
    kernel.run("x = 2; open('a.txt', 'w').write('second'); open('/root/kept', 'w').close()")
    until_asleep(kernel)
    step = panel(kernel, "watch")["steps"][1]["id"]
    assert {"name": "x", "type": "int", "shape": "", "preview": "1"} in panel(kernel, "inspect", step=step)[
        "variables"
    ]
    assert (kernel.cwd / "a.txt").read_text() == "second" and panel(kernel, "status")["asleep"]

    for options in ({}, {"now": True}):
        until_asleep(kernel)
        kernel.restart(**options)
        assert kernel.value("'x' in dir(), __import__('os').path.exists('/root/kept')") == (False, True)
        kernel.run("%undo")
        assert kernel.value("x") == 2

    kernel.run("import atexit; atexit.register(lambda: open('last.txt', 'w').write('word'))")
    until_asleep(kernel)
    kernel.stop()
    assert (kernel.cwd / "last.txt").read_text() == "word"

    kernel = launch(**kernel.settings)
    kernel.run("%resume")
    kernel.run("x = 3")
    until_asleep(kernel)
    os.kill(kernel.pid, signal.SIGKILL)
    kernel = launch(**kernel.settings)
    kernel.run("%resume")
    assert kernel.value("x") == 3
