"""The workspace: many small files coming out, one file among many, and a cell that writes steadily."""

from __future__ import annotations

import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
from kernels import Running, settle
from steps import Bench

MANY, FEW = 20_000, 2_000
MAKE = """\
import os
os.mkdir('/tmp/many')
for n in range({count}):
    with open(f'/tmp/many/{{n}}.txt', 'w') as file:
        file.write('x' * 100)
"""
STEADY = """\
with open('train.log', 'w', buffering=1) as log:
    for step in range(600):
        print(step, sum(range(50_000)), file=log)
        if step % 60 == 0:
            with open('checkpoint.npy', 'wb') as file:
                file.write(step.to_bytes(4) * (1 << 16))
"""


def _cpu(kernel: Running) -> float:
    return sum(psutil.Process(kernel.pid).cpu_times()[:2])


def measure(bench: Bench) -> None:
    for _ in range(bench.repeats):
        for count in (FEW, MANY):
            with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
                _among(replace(bench, folder=Path(folder)), count)
    with (
        tempfile.TemporaryDirectory(dir=bench.folder) as one,
        tempfile.TemporaryDirectory(dir=bench.folder) as other,
    ):
        _steady(replace(bench, folder=Path(one)), replace(bench, folder=Path(other)))


def _among(bench: Bench, count: int) -> None:
    add = bench.report.add
    with bench.kernel() as kernel:
        kernel.run(MAKE.format(count=count))
        settle()
        before = _cpu(kernel)
        seconds = kernel.run("os.rename('/tmp/many', 'many')")
        settle(3)
        if count == MANY:
            add("the host's CPU for 20,000 files coming out", _cpu(kernel) - before)
            add("20,000 files coming out", seconds)
            began = time.process_time()
            shutil.copytree(bench.folder / "many", bench.folder / ".copy")
            add("copytree's CPU for them", time.process_time() - began)
        assert len(list((bench.folder / "many").iterdir())) == count
        for number in range(9):
            settle()
            add(f"writing one file among {count:,}", kernel.run(f"open('many/{number}.txt', 'w').write('y')"))


def _steady(synced: Bench, alone: Bench) -> None:
    """The two take turns, since an emulator's speed drifts."""
    with synced.kernel() as one, alone.kernel(workspace="none") as other:
        for _ in range(2 * synced.repeats + 1):
            for name, kernel in (("a steady writer", one), ("a steady writer with no workspace", other)):
                settle()
                synced.report.add(name, kernel.run(STEADY))
