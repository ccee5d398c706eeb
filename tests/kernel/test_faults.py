"""Faults explain themselves, nothing hangs, and Jupyter's restart works."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from zeish_kernel import settings
from zeish_kernel.base import incidents
from zeish_kernel.base.deadlines import patience
from zeish_kernel.kernel import origins
from zeish_kernel.kernel.kernel import ask
from zeish_kernel.kernel.message import execute_request
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store
from zeish_kernel.workspace import Workspace

pytestmark = pytest.mark.full

FILL_MEMORY = """
import mmap, os, time
def available():
    return int(open('/proc/meminfo').read().partition('MemAvailable:')[2].split()[0]) << 10
def take(size):
    hoard.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
hoard = []
take(available() - (16 << 20))
"""


def relay_status(kernel):
    return kernel.manager.provisioner.process.wait(patience(60))


@pytest.mark.parametrize(
    ("hoarding", "panics"),
    [
        ("import numpy\nhoard = [numpy.ones(1 << 23) for _ in range(1000)]", False),
        (f"open('/proc/self/oom_score_adj', 'wb', 0).write(b'-1000')\n{FILL_MEMORY}\ntake(1 << 30)", True),
    ],
    ids=["killed", "nothing to kill"],
)
def test_out_of_memory_names_the_setting_and_undo_works_after_the_restart(launch, hoarding, panics):
    kernel = launch(autosnapshot="every")
    kernel.run("x = 'early'\n%snapshot early")
    kernel.run("x = 'late'\nopen('/root/kept', 'w').write('on disk')")
    assert "`memory` setting" in kernel.attempt("bytearray(1 << 40)").stderr
    error = kernel.attempt(hoarding, timeout=100).error
    assert "ran out of memory (the machine has 2 GiB): raise the `memory` setting" in error
    if panics:
        assert relay_status(kernel) == 1
        kernel.restart(now=True)
    assert kernel.value("open('/root/kept').read(), 'x' in dir()") == ("on disk", False)
    kernel.run("%undo")
    assert kernel.value("x") == "late"
    kernel.run("%restore early")
    assert kernel.value("x") == "early"


def test_memory_that_runs_out_inside_a_read_of_the_image_is_reported(kernel):
    """Left to itself, Linux retries such a read for ever."""
    kernel.run("import numpy._core._multiarray_umath as large\nfile = open(large.__file__, 'rb', 0)")
    cell = """
while True:
    take(256 << 10)
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    os.pread(file.fileno(), 1, 2 << 20)
"""
    assert "ran out of memory" in kernel.attempt(FILL_MEMORY + cell, timeout=60).error


def test_a_full_machine_that_still_gets_on_is_left_alone(kernel):
    kernel.run("file = open('/root/data', 'w+b')\nfor _ in range(200): file.write(bytes(1 << 20))")
    cell = """
while available() > 16 << 20:
    take(1 << 20)
began = time.monotonic()
while time.monotonic() < began + 12:
    file.seek(0)
    while file.read(1 << 20): pass
"""
    kernel.run(FILL_MEMORY + cell)
    assert kernel.value("file.tell()") == 200 << 20


def test_a_panic_is_shown_and_the_restart_takes_the_new_size(launch, tmp_path):
    kernel = launch(cwd=tmp_path)
    kernel.run("import os\nopen('/root/kept', 'w').write('on disk')\nos.sync()")
    requests = [kernel.send("open('/proc/sysrq-trigger', 'wb', 0).write(b'c')"), kernel.send("1")]
    assert "The guest's Linux panicked (sysrq triggered crash): restart" in kernel.wait(requests[0]).error
    assert kernel.wait(requests[1]).status == "aborted" and relay_status(kernel) == 1
    kernel.manager.update_env(env={"ZEISH_MEMORY": "1G"})
    kernel.restart(now=True)
    assert kernel.value("open('/root/kept').read()") == "on disk"
    assert "of 1 GiB" in kernel.run("%vm").shown


def test_a_full_guest_disk_names_the_setting(kernel):
    fill = (
        "import os\nfd = os.open('/root/big', os.O_WRONLY | os.O_CREAT)\nos.posix_fallocate(fd, 0, 64 << 30)"
    )
    run = kernel.attempt(fill)
    assert "No space left" in run.error and "raise the `disk` setting" in run.stderr
    kernel.run("os.close(fd); os.remove('/root/big'); open('/root/small', 'w').write('fits')")


def test_interrupt_and_shutdown_work_with_the_cpu_saturated(kernel):
    spin = "subprocess.Popen(['sh', '-c', 'while :; do :; done'], start_new_session=True)"
    request = kernel.send(
        f"import subprocess\nfor _ in range(8): {spin}\nprint('hot', flush=True)\nwhile True: pass"
    )
    kernel.until_printed(request, "hot")
    kernel.manager.interrupt_kernel()
    assert kernel.wait(request).reply["ename"] == "KeyboardInterrupt"
    request = kernel.send(
        "import signal; signal.signal(2, signal.SIG_IGN); print('deaf', flush=True)\nwhile True: pass"
    )
    kernel.until_printed(request, "deaf")
    relay, (record,) = kernel.manager.provisioner.process, kernel.machines().values()
    kernel.stop()
    assert relay.returncode == 0 and not Path(f"/proc/{record.vmm_pid}").exists()


def test_sixteen_kernels_started_at_once_all_answer_and_are_listed(launch):
    with ThreadPoolExecutor(16) as pool:
        kernels = list(pool.map(lambda _: launch(), range(16)))
        assert list(pool.map(lambda n: kernels[n].value(f"{n} * 2"), range(16))) == list(range(0, 32, 2))
        listed = json.loads(subprocess.check_output([sys.executable, "-m", "zeish_kernel", "ps", "--json"]))
        assert {kernel.pid for kernel in kernels} <= {machine["pid"] for machine in listed}
        table = subprocess.check_output([sys.executable, "-m", "zeish_kernel", "ps"], text=True)
        assert table.count(str(kernels[0].cwd)) == 16
        list(pool.map(lambda kernel: kernel.stop(), kernels))


def test_a_snapshot_onto_a_full_host_disk(template, tmp_path):
    """The scenario needs a small filesystem of its own, and so a mount namespace."""
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    scenario = Path(__file__).with_name("full_disk.py")
    argv = [
        *unshare,
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}/t",
        scenario,
    ]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr


async def test_a_copy_that_falls_silent_as_it_wakes_is_replaced(template, home, tmp_path, monkeypatch):
    greet, machines = Machine.greet, []

    async def greet_and_freeze_the_first(machine):
        await greet(machine)
        machines.append(machine)
        if len(machines) == 1:
            os.kill(machine.driver.process.pid, signal.SIGSTOP)
            await machine.call("clock", {"time": 0}, seconds=0.2)

    monkeypatch.setattr(Machine, "greet", greet_and_freeze_the_first)
    with Store(home, lazy=True) as store:
        runtime = Runtime(store, settings.load(tmp_path, arguments={"workspace": "none"}), tmp_path)
        retries = incidents.counts(home)["wake retry"]
        guest = await origins.load(runtime, Workspace(runtime), template, "new")
        try:
            assert incidents.counts(home)["wake retry"] == min(retries + 1, 100)
            assert "didn't wake" in runtime.notices[-1]
            assert (await ask(guest.kernel, "shell", execute_request("1"))).content["status"] == "ok"
            assert guest.machine is machines[1] and machines[0].driver.process.exited.done()
        finally:
            await guest.machine.stop()
