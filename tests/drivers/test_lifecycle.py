"""Start, interrupt, restart and death, on whichever driver ZEISH_VMM names."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from zeish_kernel.base import drivers
from zeish_kernel.base.deadlines import patience
from zeish_kernel.machine import folders


def test_the_guest_has_its_own_linux_and_sees_nothing_of_the_host(launch, tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("host only")
    kernel = launch(env={"AWS_SECRET_ACCESS_KEY": "hunter2-of-the-host"})
    kernel.run("import glob, os")
    boot = kernel.value("open('/proc/sys/kernel/random/boot_id').read()")
    assert boot != Path("/proc/sys/kernel/random/boot_id").read_text()
    assert kernel.value(f"os.path.exists({str(secret)!r}), os.path.exists({__file__!r})") == (False, False)
    kinds = kernel.value("{line.split()[2] for line in open('/proc/mounts')}")
    assert not kinds & {"9p", "virtiofs", "nfs"}

    files = "['/proc/self/environ', '/proc/1/environ', '/proc/cmdline', *glob.glob('/run/zeish/kernels/*/*.json')]"
    seen = kernel.value(f"str(os.environ) + ''.join(open(path).read() for path in {files})")
    assert "hunter2" not in seen and kernel.manager.session.key.decode() not in seen

    vm = kernel.run("%vm").shown
    assert drivers.title(os.environ["ZEISH_VMM"]) in vm
    assert ("not treat as a security boundary" in vm) == (os.environ["ZEISH_VMM"] == "qemu")


def test_an_interrupt_ends_the_cell_and_keeps_the_variables(kernel):
    kernel.run("import time\nkept = 1")
    # In short steps, as Python misses a signal that comes just as a sleep begins, until it ends.
    for cell in ("while True: pass", "while True: time.sleep(5)", "!echo asleep; sleep 3600"):
        request = kernel.send(f"print('begun', flush=True)\n{cell}")
        kernel.until_printed(request, "asleep" if cell.startswith("!") else "begun")
        kernel.manager.interrupt_kernel()
        run = kernel.wait(request)
        assert "KeyboardInterrupt" in (run.error or "") or "^C" in run.stdout
        assert kernel.value("kept") == 1


def test_sigkill_leaves_no_vmm_and_the_next_start_clears_its_files(launch):
    kernel = launch()
    ((name, record),) = kernel.machines().items()
    children = psutil.Process(kernel.pid).children(recursive=True)
    assert record.vmm_pid in [child.pid for child in children]
    os.kill(kernel.pid, signal.SIGKILL)

    def alive():
        return [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + patience(10)
    while alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not alive()
    launch().run("pass")
    assert not (folders.parent(kernel.home) / name).exists()


@pytest.mark.full
def test_a_killed_vmm_explains_itself_and_a_restart_keeps_the_disk_and_the_ports(kernel):
    kernel.run("import os, time\nx = 1\nopen('/root/kept', 'w').write('on disk')\nos.sync()")
    ports = kernel.manager.ports
    request = kernel.send("print('begun', flush=True)\ntime.sleep(3600)")
    kernel.until_printed(request, "begun")
    (record,) = kernel.machines().values()
    os.kill(record.vmm_pid, signal.SIGKILL)
    assert "The VMM was killed" in kernel.wait(request).error
    assert kernel.manager.provisioner.process.wait(patience(60)) == 1
    kernel.restart(now=True)
    assert kernel.value("open('/root/kept').read(), 'x' in dir()") == ("on disk", False)
    assert kernel.manager.ports == ports


@pytest.mark.only_on("qemu", "qemu-kvm", "cloud-hypervisor")
def test_a_guest_that_panics_ends_its_machine_and_says_so(kernel):
    assert "panicked (sysrq" in kernel.attempt("open('/proc/sysrq-trigger', 'wb', 0).write(b'c')").error
