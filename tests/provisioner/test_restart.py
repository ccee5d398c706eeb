"""Restart Kernel boots only where a promise needs it."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from jupyter_client.kernelspec import KernelSpecManager, get_kernel_spec

from zeish_kernel.base.deadlines import patience

pytestmark = pytest.mark.full

BOOT_ID = "open('/proc/sys/kernel/random/boot_id').read()"
STATE = """\
import os, subprocess
x = 1
os.chdir('/tmp'); os.environ['SET_IN_A_CELL'] = '1'
open('/root/kept', 'w').write('on disk'); open('/dev/shm/segment', 'w').close()
unflushed = open('/root/unflushed', 'w'); unflushed.write('at exit')
subprocess.Popen(['sleep', '10000'], start_new_session=True).pid
"""


@pytest.fixture
def without_provisioner(tmp_path):
    """A manager's arguments for running the kernelspec's command as it stands, as VS Code does."""
    spec = get_kernel_spec("zeish").to_dict()
    del spec["metadata"]["kernel_provisioner"]
    (tmp_path / "specs" / "zeish").mkdir(parents=True)
    (tmp_path / "specs" / "zeish" / "kernel.json").write_text(json.dumps(spec))
    return {"kernel_spec_manager": KernelSpecManager(kernel_dirs=[str(tmp_path / "specs")])}


@pytest.mark.parametrize("way", ["tcp", "ipc", "no provisioner"])
def test_only_the_disk_and_linux_are_kept(launch, way, without_provisioner, tmp_path_factory):
    ipc = {"transport": "ipc", "ip": str(tmp_path_factory.mktemp("ipc") / "k")}
    kernel = launch(manager={"tcp": {}, "ipc": ipc, "no provisioner": without_provisioner}[way])
    boot, folder = kernel.value(f"{BOOT_ID}, __import__('os').getcwd()")
    child = kernel.run(STATE).of("execute_result")[0]["data"]["text/plain"]
    relay, (machine,) = kernel.pid, kernel.machines().values()
    kernel.restart()
    assert kernel.run("import os").reply["execution_count"] == 1
    assert kernel.value(f"{BOOT_ID}, os.getcwd()") == (boot, folder)
    left = f"'x' in dir(), 'SET_IN_A_CELL' in os.environ, os.path.exists('/proc/{child}'), os.listdir('/dev/shm')"
    assert kernel.value(left) == (False, False, False, [])
    assert kernel.value("open('/root/kept').read(), open('/root/unflushed').read()") == ("on disk", "at exit")
    same = way != "no provisioner"
    assert (kernel.pid == relay, psutil.pid_exists(relay), psutil.pid_exists(machine.vmm_pid)) == (same,) * 3

    kernel.run("%%fork\n6 * 7")
    assert kernel.value("forks[0].value") == 42
    (machine,) = kernel.machines().values()
    kernel.stop()
    assert not Path(f"/proc/{machine.vmm_pid}").exists()


def test_changed_settings_apply_and_only_a_new_size_boots(launch, tmp_path):
    (settings := tmp_path / "zeish.toml").write_text("autosnapshot_count = 5\nmagics = true\n")
    kernel = launch(cwd=tmp_path)
    kernel.run("open('/root/kept', 'w').write('on disk')")
    boot = kernel.value(BOOT_ID)

    settings.write_text("magics = false\n")
    kernel.restart()
    assert "Magics are off" in kernel.attempt("%vm").error and kernel.value(BOOT_ID) == boot

    settings.write_text("memroy = '1G'\n")
    kernel.restart()
    assert "did you mean `memory`" in kernel.attempt("1").error

    settings.write_text("")
    kernel.manager.update_env(env={"ZEISH_MEMORY": "1G"})
    kernel.restart()
    assert "of 1 GiB" in kernel.run("%vm").shown and kernel.value(BOOT_ID) != boot
    assert kernel.value("open('/root/kept').read()") == "on disk"


def test_a_preloaded_package_is_fresh_and_an_upgrade_of_it_is_used(kernel):
    look = "numpy.__version__, pandas.get_option('display.max_columns'), matplotlib.get_backend()"
    waits = "__import__('zeish_guest').preloading.waiting.has"
    assert kernel.value(f"{waits}('sklearn.ensemble') and {waits}('matplotlib.backends.backend_agg')")
    assert kernel.value("[name for name in dir() if name in ('sklearn', 'figure', 'Figure')]") == []
    kernel.run("import matplotlib, numpy, pandas")
    before, numbers = kernel.value(look), {kernel.value("numpy.random.rand()")}
    assert before[1] == 20 and "inline" in before[2]
    for _ in range(2):
        kernel.run("pandas.set_option('display.max_columns', 3)")
        kernel.restart()
        assert kernel.value(f"{waits}('pandas')")
        kernel.run("import matplotlib, numpy, pandas")
        assert kernel.value(look) == before
        numbers.add(kernel.value("numpy.random.rand()"))
    assert len(numbers) == 3

    upgrade = (
        "with open(numpy.__file__, 'a') as file: file.write('__version__ += \".post1\"')  # as pip would"
    )
    kernel.run(upgrade)
    kernel.restart()
    kernel.run("import numpy", timeout=300)
    assert kernel.value("numpy.__version__") == f"{before[0]}.post1"


def test_a_stuck_cell_ends_and_undo_goes_back_to_before_it(launch):
    kernel = launch(autosnapshot="every")
    kernel.run("import signal; x = 1")
    boot = kernel.value(BOOT_ID)
    # `sum` never gives up the GIL, so a line printed just before it might not be sent. A prompt is waited for.
    kernel.send("signal.signal(2, signal.SIG_IGN); input(); sum(range(10**15))", allow_stdin=True)
    kernel.client.get_stdin_msg(timeout=patience(60))
    kernel.client.input("")
    time.sleep(1)
    kernel.restart()
    assert kernel.value(f"'x' in dir(), {BOOT_ID}") == (False, boot)
    kernel.run("%undo")
    assert kernel.value("x") == 1


def test_jupyters_sigterm_during_a_slow_restart_does_not_cost_the_disk(launch):
    kernel = launch()
    kernel.run("import os; open('/root/kept', 'w').write('on disk'); os.sync()")
    (machine,) = kernel.machines().values()
    os.kill(machine.vmm_pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        restarting = pool.submit(kernel.manager.restart_kernel)
        kernel.until(lambda message: message["msg_type"] == "shutdown_reply")
        os.kill(machine.pid, signal.SIGTERM)  # as Jupyter does after half of its wait
        time.sleep(1)
        os.kill(machine.vmm_pid, signal.SIGKILL)
        restarting.result()
    assert kernel.value("open('/root/kept').read()") == "on disk"
