"""NumPy and plain Python on each CPU that emulated machines have had. The machines take turns."""

from __future__ import annotations

import statistics
import warnings
from contextlib import ExitStack
from unittest import mock

from zeish_kernel import EmulationWarning, Sandbox
from zeish_kernel.base import emulation

REPEATS = 7
SET_UP = """
import numpy as np, timeit
random = np.random.default_rng(0)
matrix, floats, integers = random.random((200, 200)), random.random(500_000), random.integers(0, 1 << 30, 500_000)
"""
WORK = {
    "a product of 200 x 200 matrices": "matrix @ matrix",
    "`x * x + x` and its sum, 500,000 floats": "(floats * floats + floats).sum()",
    "`np.exp`, the same": "np.exp(floats)",
    "`np.sort`, the same": "np.sort(floats)",
    "a comparison and a count, 500,000 integers": "np.count_nonzero(integers > 1 << 29)",
    "a loop in plain Python": "sum(n * n for n in range(100_000))",
}


def value(box: Sandbox, code: str) -> str:
    execution = box.run_code(code, timeout=600)
    if execution.error:
        raise SystemExit(execution.error.traceback)
    return execution.text or ""


def main() -> None:
    warnings.simplefilter("ignore", EmulationWarning)
    with ExitStack() as stack:
        boxes = []
        for cpu in (emulation.X86_64_V2, emulation.X86_64_V3):
            with mock.patch.object(emulation, "CPUS", (cpu,)):
                boxes.append(stack.enter_context(Sandbox.create(vmm="qemu", timeout=0)))
            value(boxes[-1], SET_UP)
        print("| Under emulation | x86-64-v2 | x86-64-v3 | v3 against v2 |\n|---|---|---|---|")
        for name, code in WORK.items():
            timed = f"timeit.timeit(lambda: {code}, number=1)"
            rounds = [[float(value(box, timed)) for box in boxes] for _ in range(1 + REPEATS)][1:]
            old, new = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {old * 1000:.3g} ms | {new * 1000:.3g} ms | {new / old:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
