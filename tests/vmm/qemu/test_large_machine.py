"""One template for what the usual one lacks: several CPUs, memory above 4 GiB, and a list to preload."""

import pytest

from zeish_kernel import Sandbox
from zeish_kernel.base.deadlines import patience
from zeish_kernel.store.store import Store

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")]

PATCH_THE_SCHEDULER = """
import os
switch = os.open('/proc/sys/kernel/sched_schedstats', os.O_WRONLY)
for turn in range(300):
    os.pwrite(switch, b'%d' % (turn % 2), 0)
os.cpu_count()
"""


@pytest.fixture
def box(template):
    with Sandbox.create(vmm="qemu", vcpus=2, memory="5G", preload=["tqdm.auto", "absent"], timeout=0) as box:
        yield box


def test_a_guest_survives_patching_code_that_another_cpu_is_running(box):
    """Linux rewrites its own code as it runs, which QEMU gets wrong when each CPU has a thread."""
    box.commands.run("while :; do /bin/true; done", background=True)
    box.commands.run("python3 -c 'import time\nwhile True: time.sleep(0.0001)'", background=True)
    assert box.run_code(PATCH_THE_SCHEDULER, timeout=patience(120)).text == "2"


def test_only_the_listed_modules_are_preloaded_and_they_know_that_they_are_in_a_notebook(box):
    box.run_code("from zeish_guest.preloading.waiting import has\nwaiting = has('numpy'), has('tqdm.auto')")
    look = "import tqdm.auto; *waiting, tqdm.auto.tqdm.__mro__[1].__name__"
    assert box.run_code(look).text == "(False, True, 'tqdm_notebook')"


def test_free_pages_are_found_above_the_devices_addresses(box, home):
    box.run_code(
        "kept = b'kept' * (16 << 20)\nfreed = b'gone' * (64 << 20)\ndel freed", timeout=patience(120)
    )
    snapshot = box.create_snapshot().snapshot_id
    try:
        with Store(home) as store:
            assert 64 << 20 < store.layers(store.node(snapshot).memory)[-1].bytes < 128 << 20
        with Sandbox.create(snapshot) as copy:
            assert copy.run_code("kept.count(b'kept') >> 20", timeout=patience(120)).text == "16"
    finally:
        Sandbox.delete_snapshot(snapshot)
