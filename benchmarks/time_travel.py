"""What a long history costs a cell and the panel, and what %diff and %recover take."""

from __future__ import annotations

import time

from kernels import Running, hold, settle
from steps import SMALL_CHANGE, Bench

STEPS = 1000


def _listing(kernel: Running) -> float:
    began = time.perf_counter()
    kernel.client.control_channel.send(kernel.client.session.msg("zeish_request", {"op": "watch"}))
    assert len(kernel.client.get_control_msg(timeout=60)["content"]["value"]["steps"]) > STEPS
    return time.perf_counter() - began


def measure(bench: Bench) -> None:
    add = bench.report.add
    with bench.kernel() as long, bench.kernel() as short:
        long.run(*(f"x{number} = {number}" for number in range(STEPS)))
        for _ in range(4 * bench.repeats):
            for name, kernel in (("a cell after 1,000 steps", long), ("a cell after few steps", short)):
                settle()
                add(name, kernel.run("1"))
            add("listing 1,000 steps for the panel", _listing(long))
    with bench.kernel() as kernel:
        kernel.run(hold(512), "part = data[: 8 << 20].copy()")
        for _ in range(min(3, bench.repeats)):
            kernel.run("%snapshot before", SMALL_CHANGE)
            for name, cell in (("%diff, 576 MiB held", "%diff"), ("%recover of 64 MiB", "%recover part")):
                settle()
                add(name, kernel.run(cell))
