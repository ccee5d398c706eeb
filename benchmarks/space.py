"""What the store and the host are left holding."""

from __future__ import annotations

import time

import psutil
from kernels import Running, hold, settle
from report import MIB
from steps import Bench

from zeish_kernel.store import gc

USE_AND_FREE = "import numpy as np\ndata = np.arange(800 << 17)\ndel data"
WRITE_AND_DELETE = """
import os
block = os.urandom(1 << 20)
with open('/root/big', 'wb', 0) as file:
    for _ in range(400): file.write(block)
    os.fsync(file.fileno())
os.remove('/root/big')
"""


def measure(bench: Bench) -> None:
    def stored() -> float:
        time.sleep(2)
        settle()
        return sum(path.stat().st_blocks * 512 for path in bench.store.folder.rglob("*")) / MIB

    cells = {"512 MiB held": hold(512), "800 MiB freed": USE_AND_FREE, "400 MiB deleted": WRITE_AND_DELETE}
    for name, cell in cells.items():
        gc.collect(bench.store, thorough=True)
        with bench.kernel() as kernel:
            before = stored()
            kernel.run(cell, "%snapshot one", "%restore one")
            bench.report.add(f"the store's growth, {name}", stored() - before, "MiB")

    with bench.kernel() as kernel:
        before = _resident(kernel)
        kernel.run(USE_AND_FREE)
        time.sleep(30)
        bench.report.add(
            "a machine's growth, 30 s after 800 MiB was freed", _resident(kernel) - before, "MiB"
        )


def _resident(kernel: Running) -> float:
    (machine,) = kernel.machines("kernel")
    return psutil.Process(machine.vmm_pid).memory_info().rss / MIB


def restores(bench: Bench) -> None:
    with bench.kernel() as kernel:
        kernel.run("x = 1", "%snapshot one")
        for count in range(1, 241):
            kernel.run("%restore one")
            if count in (40, 240):
                settle()
                rss = psutil.Process(kernel.pid).memory_info().rss
                bench.report.add(f"relay memory after {count} restores", rss / MIB, "MiB")
