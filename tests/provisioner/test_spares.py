"""A process that starts kernels keeps a relay and its machine ready for the next."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from zeish_kernel.base.deadlines import patience
from zeish_kernel.machine import folders
from zeish_provisioner.spare_pool import Recipe, pool

pytestmark = pytest.mark.full

STARTS_ONE = """
import sys
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="zeish", startup_timeout=600)
client.execute_interactive(sys.argv[1], timeout=600)
print("ready", flush=True)
input()
"""


def until(find):
    deadline = time.monotonic() + patience(60)
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def spare_of(home, parent):
    """Its machine's id and record."""
    children = {child.pid for child in psutil.Process(parent).children()}
    spares = (entry for entry in folders.running(home) if entry[1].role == "spare" and entry[1].vmm_pid)
    return next((entry for entry in spares if entry[1].pid in children), None)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def spare(home):
    yield lambda: until(lambda: spare_of(home, os.getpid()))
    time.sleep(1.5)  # the last kernel's order may be on its way
    pool.keep(Recipe([], {}), "", "", 0)
    until(lambda: not spare_of(home, os.getpid()))


def test_the_next_kernel_takes_the_spare_and_has_nothing_of_the_last(spare, launch, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").write_text(name)
    first = launch(
        tmp_path / "first", "a.ipynb", {"TOKEN": "first's"}, spares=1, envs="TOKEN", network="none"
    )
    first.run("import os, random\nmine = random.random()")
    machine, record = spare()
    waiting = psutil.Process(record.pid)
    assert waiting.cwd() == "/" and "first" not in repr((waiting.environ(), waiting.cmdline()))

    second = launch(tmp_path / "second", "b.ipynb", spares=1, envs="OTHER=2")
    second.run("import os, random")
    assert (second.pid, second.machine()) == (record.pid, machine)
    assert second.machines()[machine].label == str(tmp_path / "second" / "b.ipynb")
    seen = (
        "os.listdir(), os.environ.get('TOKEN'), os.environ['OTHER'], os.listdir('/home'), len(In), len(Out)"
    )
    assert second.value(seen) == (["second.txt"], None, "2", ["user"], 2, 0)
    assert second.value("random.random()") != first.value("mine")
    assert "internet" in (shown := second.run("%vm").shown) and "Automatic snapshots and caches take" in shown
    second.run("open('result.txt', 'w').write('out')\n%snapshot one")
    assert (tmp_path / "second" / "result.txt").read_text() == "out"
    second.run("%restore one")
    second.restart()
    assert (second.pid, second.value("open('result.txt').read()")) == (record.pid, "out")

    # A restart with new settings takes the spare's relay, and no template. The next spare still has a machine.
    machine, record = spare()
    second.manager.update_env(env={"ZEISH_AUTOSNAPSHOT_COUNT": "7"})
    second.restart()
    assert (second.pid, second.value("open('result.txt').read()")) == (record.pid, "out")
    until(lambda: machine not in second.machines())

    # A spare whose machine has died still serves as a relay, and one that has died itself is passed over.
    for victim in ("vmm_pid", "pid"):
        machine, record = spare()
        os.kill(getattr(record, victim), signal.SIGKILL)
        kernel = launch(spares=1)
        assert kernel.value("1 + 1") == 2 and kernel.machine() != machine
        assert (kernel.pid == record.pid) == (victim == "vmm_pid")

    machine, record = spare()
    kernel = launch(memory="plenty")
    assert kernel.pid == record.pid and "memory" in kernel.attempt("1").error
    until(lambda: has_ended(record.vmm_pid))


def test_a_spare_waits_for_a_pause_and_ends_with_its_process(home, template, tmp_path):
    argv, env = (
        [sys.executable, "-c", STARTS_ONE, "import time; time.sleep(3)"],
        {**os.environ, "ZEISH_SPARES": "1"},
    )
    with subprocess.Popen(
        argv, cwd=tmp_path, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as program:
        try:
            assert program.stdout.readline() == b"ready\n"
            (relay,) = psutil.Process(program.pid).children()
            machine, record = until(lambda: spare_of(home, program.pid))
        finally:
            program.kill()
    until(lambda: all(map(has_ended, (record.pid, record.vmm_pid, relay.pid))))
    assert not (folders.parent(home) / machine).exists()
