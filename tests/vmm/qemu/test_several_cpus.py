"""Linux rewrites its own code as it runs, which QEMU gets wrong when each CPU has a thread."""

import pytest

from zeish_kernel import Sandbox
from zeish_kernel.base.deadlines import patience

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")

PATCH_THE_SCHEDULER = """
import os
switch = os.open('/proc/sys/kernel/sched_schedstats', os.O_WRONLY)
for turn in range(300):
    os.pwrite(switch, b'%d' % (turn % 2), 0)
os.cpu_count()
"""


def test_a_guest_survives_patching_code_that_another_cpu_is_running(template):
    with Sandbox.create(vmm="qemu", vcpus=2, preload=False, timeout=0) as box:
        box.commands.run("while :; do /bin/true; done", background=True)
        box.commands.run("python3 -c 'import time\nwhile True: time.sleep(0.0001)'", background=True)
        assert box.run_code(PATCH_THE_SCHEDULER, timeout=patience(120)).text == "2"
