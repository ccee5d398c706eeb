"""QEMU 7.2's `cmpxchg16b` spoils the flags between two interrupts, which come closest while a new copy wakes."""

import pytest

from zeish_kernel import Sandbox
from zeish_kernel.base.deadlines import patience

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")]

INTERRUPT_OFTEN = """
import ctypes, struct
open('/proc/sys/kernel/perf_cpu_time_max_percent', 'w').write('0')
software, perf_event_open, nanoseconds = 1, 298, 50_000
clock = ctypes.create_string_buffer(struct.pack('IIQQ', software, 128, 0, nanoseconds), 128)
timer = ctypes.CDLL(None).syscall(perf_event_open, clock, -1, 0, -1, 0)
"""


def test_a_guest_wakes_under_a_storm_of_interrupts(template):
    with Sandbox.create(vmm="qemu", timeout=0) as box:
        assert not box.run_code(INTERRUPT_OFTEN, timeout=patience(60)).error
        saved = box.create_snapshot().snapshot_id
        try:
            for _ in range(20):
                box.restore(saved)
                assert box.run_code("timer >= 0", timeout=patience(60)).text == "True"
        finally:
            Sandbox.delete_snapshot(saved)
