"""What it costs to save at a shutdown, to sleep, to skip cells, and to keep a snapshot for days."""

from __future__ import annotations

import subprocess
import sys
import threading
import time

import nbformat
import psutil
from kernels import hold, settle
from report import MIB
from steps import Bench

from zeish_kernel.store import cold, gc, memory_files, names, scopes

ORDERS = """
import numpy as np, pandas as pd
rng, frames = np.random.default_rng(0), []
while sum(frame.memory_usage(deep=True).sum() for frame in frames) < 512 << 20:
    n = 200_000
    frames.append(pd.DataFrame({
        "id": np.arange(n) + n * len(frames),
        "time": pd.to_datetime(1_700_000_000 + rng.integers(0, 60, n).cumsum(), unit="s"),
        "customer": rng.integers(0, 50_000, n),
        "country": pd.Series(["Germany", "France", "Spain", "Italy", "Poland"]).take(rng.integers(0, 5, n)).array,
        "quantity": rng.poisson(3, n),
        "price": rng.lognormal(3, 1, n).round(2),
        "score": rng.random(n),
        "returned": rng.random(n) < 0.1,
    }))
"""


def measure(bench: Bench) -> None:
    for part in (_shutdown, _sleep, _cache, _cold, _template):
        part(bench)


def _shutdown(bench: Bench) -> None:
    for _ in range(bench.repeats):
        for resume in ("never", "ask"):
            with bench.kernel(autosnapshot="auto", resume=resume) as kernel:
                kernel.run(hold(512))
                time.sleep(3)
                settle()
            bench.report.add(f"shutdown, resume {resume}", kernel.shutdown_seconds)


def _sleep(bench: Bench) -> None:
    with bench.kernel(autosnapshot="auto", hibernate_after="3s") as kernel:
        kernel.run(hold(512), "%snapshot held")
        for _ in range(bench.repeats):
            settle()
            bench.report.add("a restore's reply", kernel.run("%restore held", "1"))
            while kernel.machines("kernel"):
                time.sleep(0.1)
            time.sleep(1)
            settle()
            relay = psutil.Process(kernel.pid)
            rss = sum(process.memory_info().rss for process in (relay, *relay.children(recursive=True)))
            bench.report.add("a sleeper's memory", rss / MIB, "MiB")
            bench.report.add("a sleeper's reply", kernel.run("1"))


def _cache(bench: Bench) -> None:
    def run(last: str) -> float:
        cells = [hold(256), *["import time; time.sleep(14.2)"] * 4, last]
        nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), file)
        flags = [f"--{name}={value}" for name, value in bench.settings.items()]
        settle()
        began = time.perf_counter()
        command = [sys.executable, "-m", "zeish_kernel", "run", "--cache", *flags, str(file)]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - began

    file = bench.folder / "cached.ipynb"
    bench.report.add("first run", run("data[0]"))
    for number in range(1, bench.repeats + 1):
        bench.report.add("second run", run(f"data[{number}]"))
    names.drop_scope(bench.store, scopes.of_path(bench.store, file))


def _cold(bench: Bench) -> None:
    store, add = bench.store, bench.report.add
    with bench.kernel() as kernel:
        kernel.run(ORDERS, "%snapshot orders", "%vm reset")
        time.sleep(2)
        names.remove_nodes(store, kernel.scope, [entry.node.id for entry in kernel.snapshots()[1:]])
        add("a fresh snapshot's size", kernel.snapshots()[0].bytes / MIB, "MiB")
        gc.collect(store, thorough=True)
        began = time.perf_counter()
        for layer in store.layers(kernel.snapshots()[0].node.memory)[1:]:  # as on the day after
            cold.compress_layer(store, layer, threading.Event())
        add("compressing it", time.perf_counter() - began)
        add("a cold snapshot's size", kernel.snapshots()[0].bytes / MIB, "MiB")
        settle()
        add("restoring a cold snapshot", kernel.run("%restore orders", "1"))


def _template(bench: Bench) -> None:
    store, layer = bench.store, str(bench.template.memory)
    files = [store.files / store.layers(layer)[0].file, memory_files.cached_path(store, layer)]
    with store.chain("memory", layer) as chain:
        pages = int((chain.indexes[0].offsets != 0).sum()) * chain.block_size
    space = sum(file.stat().st_blocks * 512 for file in files if file.exists())
    bench.report.add("a template's space", space / MIB, "MiB")
    bench.report.add("a template's pages", pages / MIB, "MiB")
