"""The measurements. Every time ends at a cell's reply."""

from __future__ import annotations

import asyncio
import io
import os
import time
import warnings
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from itertools import cycle, islice, permutations
from pathlib import Path
from typing import Any, TypeVar

import analysis
import floor
import psutil
from kernels import Running, hold, settle
from report import MIB, Report

from zeish_kernel.store.records import Node, Vmm
from zeish_kernel.store.store import Store

T = TypeVar("T")
SMALL_CHANGE = "data[len(data) // 2 :][:10] += 1"
FIRST_PLOT = "import matplotlib.pyplot as plt\nplt.plot([1, 3, 2])\nplt.show()"
CHANGE_ON_DISK = "open('/root/small', 'a').write('x')"


@dataclass
class Bench:
    report: Report
    store: Store
    vmm: Vmm
    template: Node
    settings: dict[str, Any]
    folder: Path
    repeats: int
    kishu: str | None
    loop: asyncio.AbstractEventLoop

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self.loop.run_until_complete(work)

    def kernel(self, **settings: Any) -> Running:
        return Running.zeish(
            self.folder, {**self.settings, "autosnapshot": "off", "resume": "never", "spares": 0, **settings}
        )

    def sandbox(self, spares: int = 0) -> Any:
        from zeish_kernel import Sandbox

        with warnings.catch_warnings(action="ignore"):
            return Sandbox.create(timeout=3600, spares=spares, **self.settings)


def start(bench: Bench) -> None:
    add = bench.report.add
    Running.local(bench.folder).__exit__()
    bench.sandbox().kill()
    for _ in range(bench.repeats + 2):
        for name, launch in (("start", bench.kernel), ("local start", lambda: Running.local(bench.folder))):
            settle()
            with launch() as kernel:
                add(name, kernel.start_seconds)
        settle()
        add("floor start", bench.wait(floor.start(bench.store, bench.vmm, bench.template)))
        settle()
        began = time.perf_counter()
        with bench.sandbox() as box:
            box.run_code("1")
            add("Sandbox.create", time.perf_counter() - began)


def spares(bench: Bench) -> None:
    def rest() -> None:
        time.sleep(3)
        settle()

    bench.kernel(spares=1).__exit__()
    bench.sandbox(spares=1).kill()
    for _ in range(bench.repeats + 2):
        rest()
        with Running.local(bench.folder) as local:
            bench.report.add("local start, beside spares", local.start_seconds)
        rest()
        used = {child.pid: _own_cpu_seconds(child.pid) for child in psutil.Process().children()}
        with bench.kernel(spares=1) as kernel:
            share = _own_cpu_seconds(kernel.pid) - used[kernel.pid]
            bench.report.add("the host's share of a start with a spare", share)
            bench.report.add("start with a spare", kernel.start_seconds)
        rest()
        began = time.perf_counter()
        with bench.sandbox(spares=1) as box:
            box.run_code("1")
            bench.report.add("Sandbox.create with a spare", time.perf_counter() - began)
    bench.kernel().__exit__()  # these dismiss the last spares
    bench.sandbox().kill()
    rest()


def _own_cpu_seconds(pid: int) -> float:
    """From the clock that `clock_getcpuclockid` names, since /proc counts only hundredths."""
    return time.clock_gettime(~pid << 3 | 2)


def cell(bench: Bench) -> None:
    bare = bench.wait(floor.started(bench.store, bench.vmm, bench.template))
    with bench.kernel(autosnapshot="idle") as ours, Running.local(bench.folder) as local:
        runs: dict[str, Callable[[str], float]] = {
            "cell": ours.run,
            "local cell": local.run,
            "floor cell": lambda code: bench.wait(bare.run(code)),
        }
        # In every order, since a kernel works on after its reply, and that slows whichever is next.
        for order in islice(cycle(permutations(runs)), 12 * bench.repeats):
            for name in order:
                bench.report.add(name, runs[name]("1"))
                time.sleep(0.04)
        bench.wait(bare.stop())
        time.sleep(3)
        settle()
        relay = psutil.Process(ours.pid)
        before, began = _cpu_seconds(relay), time.perf_counter()
        time.sleep(10)
        bench.report.add(
            "idle CPU", 100 * (_cpu_seconds(relay) - before) / (time.perf_counter() - began), "% of a core"
        )
        bench.report.add("relay memory", relay.memory_info().rss / MIB, "MiB")


def _cpu_seconds(relay: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in (relay, *relay.children(recursive=True)))


def run_all(bench: Bench) -> None:
    for turn in range(bench.repeats):
        for mode in ("auto", "off")[:: 1 - turn % 2 * 2]:
            with bench.kernel(autosnapshot=mode) as kernel:
                time.sleep(2)
                settle()
                bench.report.add(f"Run All, {mode}", kernel.run(*analysis.CELLS))


def restart(bench: Bench) -> None:
    plain = Running.zeish(bench.folder, {**bench.settings, "autosnapshot": "off"}, provisioner=False)
    with bench.kernel() as ours, plain, Running.local(bench.folder) as local:
        kernels = {"restart": ours, "restart with no provisioner": plain, "local restart": local}
        for kernel in kernels.values():
            kernel.run("import pandas")
        for _ in range(bench.repeats + 2):
            for name, kernel in kernels.items():
                settle()
                bench.report.add(name, kernel.restart() + kernel.run("import pandas"))


def imports(bench: Bench) -> None:
    for _ in range(min(3, bench.repeats)):
        for name, code in (
            ("import sklearn.ensemble", "import sklearn.ensemble"),
            ("first plot", FIRST_PLOT),
        ):
            for prefix, launch in (("", bench.kernel), ("local ", lambda: Running.local(bench.folder))):
                with launch() as kernel:
                    time.sleep(1.5)
                    settle()
                    bench.report.add(prefix + name, kernel.run(code))
    with bench.kernel() as kernel:
        bench.report.add("import pandas", kernel.run("import pandas"))
        bench.report.add("restart after a kill, a cold boot", kernel.restart(now=True) + kernel.run("1"))
        bench.report.add("import pandas after a cold boot", kernel.run("import pandas"))


def saving(bench: Bench, size: int, repeats: int) -> None:
    def add(name: str, value: float, unit: str = "s") -> None:
        bench.report.add(f"{name}, {size} MiB", value, unit)

    def rest() -> None:
        time.sleep(2)
        settle()

    dump = bench.folder / "session.pkl"
    for turn in range(repeats if size == 512 else min(2, repeats)):
        with bench.kernel() as kernel:
            kernel.run(hold(size))
            rest()
            add("first snapshot", kernel.run("%snapshot first"))
            if size == 512 and turn:
                add("restore straight after the snapshot", kernel.run("%restore first", "1"))
                rest()
                add("a later restore of it", kernel.run("%restore first", "1"))
                add("a pass over the array, the first since", kernel.run("data[::512].sum()"))
                add("a pass over the array, the second", kernel.run("data[::512].sum()"))
            for _ in range(repeats * (turn == 0)):
                settle()
                add("a trivial cell beside the next snapshot", kernel.run("1"))
                kernel.run(SMALL_CHANGE)
                settle()
                add("next snapshot", kernel.run("%snapshot next"))
                add("next snapshot's size", kernel.snapshots()[-1].bytes / MIB, "MiB")
            if turn == 0:
                _restores(bench, kernel, size, repeats)
        if size == 512:
            with bench.kernel(autosnapshot="idle") as kernel:
                kernel.run(hold(size))
                rest()
                add("first %snapshot after an automatic one", kernel.run("%snapshot first"))
        # In turns with ours, and like it in a new kernel, since a host may be slow to give out fresh memory.
        with Running.local(bench.folder) as local:
            local.run(f"import dill\n{hold(size)}")
            rest()
            add("dill dump", local.run(f"dill.dump_module({str(dump)!r})"))
            add("dill load", local.run(f"dill.load_module({str(dump)!r})", "1"))
            if size == 512:
                rest()
                add("plain write of the array", local.run(f"data.tofile({str(dump)!r} + '.raw')"))
                Path(f"{dump}.raw").unlink()
        dump.unlink()

    if bench.kishu and 0 < size <= 512:
        _kishu(bench, bench.kishu, size)


def _restores(bench: Bench, kernel: Running, size: int, repeats: int) -> None:
    """In turns with the floor's, so that a busy spell of the host slows both."""
    parent, node = bench.wait(floor.idle_snapshot(bench.store, bench.vmm, bench.template, hold(size)))
    bench.wait(parent.stop())
    bench.wait(floor.start(bench.store, bench.vmm, node))
    kernel.run("total = int(data.sum())")
    for name, cell in (("restore", "%snapshot back"), ("restore into a cell", "%snapshot back\npass")):
        kernel.run(cell)
        for _ in range(repeats * (name == "restore" or size == 512)):
            kernel.run(SMALL_CHANGE)
            settle()
            bench.report.add(f"{name}, {size} MiB", kernel.run("%restore back", "1"))
            settle()
            bare = bench.wait(floor.start(bench.store, bench.vmm, node))
            bench.report.add(f"floor restore, {size} MiB", bare)
        kernel.run("assert data.sum() == total")
    bench.store.unpin(node)


def _kishu(bench: Bench, python: str, size: int) -> None:
    """Kishu commits after each cell, so this is the time of the small change itself."""
    import nbformat

    notebook = bench.folder / f"kishu-{size}.ipynb"
    nbformat.write(nbformat.v4.new_notebook(), notebook)
    with Running.local(bench.folder, python) as local:
        local.run(f"import os; os.environ['KISHU_PATH_ROOT'] = {str(bench.folder)!r}")
        local.run(f"import kishu; kishu.init_kishu({str(notebook)!r})", hold(size))
        for _ in range(2):
            settle()
            bench.report.add(f"Kishu commit, {size} MiB", local.run(SMALL_CHANGE))


def forks(bench: Bench, counts: list[int]) -> None:
    parent, node = bench.wait(floor.idle_snapshot(bench.store, bench.vmm, bench.template, hold(512)))
    with bench.kernel() as kernel:
        kernel.run(hold(512))
        settle()
        bench.report.add("first fork of 1", kernel.run("%%fork\n1"))
        for count in counts:
            for _ in range(bench.repeats if count < 64 else 1):
                settle()
                bench.report.add(f"fork of {count}", kernel.run(f"%%fork {count}\n1"))
                kernel.run("assert all(run.ok for run in forks)")
                settle()
                bench.report.add(
                    f"floor fork of {count}",
                    bench.wait(floor.fork(bench.store, bench.vmm, parent, node, count)),
                )
    bench.wait(parent.stop())
    bench.store.unpin(node)


def clones(bench: Bench, counts: list[int]) -> None:
    from zeish_kernel.machine import folders

    for size, count in ((512, min(8, max(counts))), (1024, max(counts))):
        with bench.sandbox() as box:
            box.run_code(hold(size), timeout=3600)
            before = {name for name, _ in folders.running(bench.store.home)}
            live = box.fork(count=count)
            answers = [clone.run_code("int(data[-1])", timeout=600).text for clone in live]
            answered = answers.count(str(size << 17))
            bench.report.add(f"clones that answer, of {count} holding {size} MiB", answered, "clones")
            time.sleep(2)
            for name, record in folders.running(bench.store.home):
                if name not in before and record.pid == os.getpid():
                    private = psutil.Process(record.vmm_pid).memory_full_info().uss
                    bench.report.add(f"an idle clone's private memory, {size} MiB held", private / MIB, "MiB")
            for clone in live:
                clone.kill()


def disk(bench: Bench) -> None:
    fill = "import os\nblock = os.urandom(1 << 20)\nwith open('/root/big', 'wb', 0) as file:\n"
    fill += "    for _ in range(2048): file.write(block)\n    os.fsync(file.fileno())\n"
    fill += "    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)"
    with bench.kernel() as kernel:
        for state, cell in (("empty disk", "pass"), ("2 GiB on disk", fill)):
            kernel.run(cell, "%snapshot base", "%%fork\n1")
            for _ in range(bench.repeats):
                kernel.run(CHANGE_ON_DISK)
                settle()
                bench.report.add(f"further snapshot, {state}", kernel.run("%snapshot further"))
                bench.report.add(
                    f"further snapshot's size, {state}", kernel.snapshots()[-1].bytes / MIB, "MiB"
                )
            for _ in range(min(3, bench.repeats)):
                settle()
                bench.report.add(f"clone, {state}", kernel.run(f"%%fork --keep\n{CHANGE_ON_DISK}"))
                bench.report.add(f"kept clone's size, {state}", kernel.snapshots()[-1].bytes / MIB, "MiB")


def history(bench: Bench) -> None:
    with bench.kernel() as kernel:
        kernel.run(hold(512))
        for number in range(1, 101):
            kernel.run(f"x{number} = {number}\n{SMALL_CHANGE}", f"%snapshot s{number}")
        sizes = [entry.bytes / MIB for entry in kernel.snapshots()]
        bench.report.add("space of the 1st snapshot", sizes[0], "MiB")
        bench.report.add("space of 100 snapshots", sum(sizes), "MiB")
        for _ in range(bench.repeats):
            for name, label in (("s1", "1st"), ("s100", "100th")):
                settle()
                bench.report.add(f"restoring the {label}", kernel.run(f"%restore {name}", "1"))


class _Noise(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._left, self._block = size, os.urandom(MIB)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        piece = self._block[: min(self._left, size if size > 0 else MIB)]
        self._left -= len(piece)
        return piece


def transfer(bench: Bench, mebibytes: int) -> None:
    for _ in range(min(3, bench.repeats)):
        bare = bench.wait(floor.started(bench.store, bench.vmm, bench.template))
        settle()
        bench.report.add("the bare link's rate", mebibytes / bench.wait(bare.pour(mebibytes)), "MiB/s")
        bench.wait(bare.stop())
        with bench.sandbox() as box:
            box.run_code("1")  # as the floor's machine has
            settle()
            began = time.perf_counter()
            box.files.write("big", _Noise(mebibytes * MIB))
            size = box.run_code("import os; os.path.getsize('big')").text
            rate = mebibytes / (time.perf_counter() - began)
            bench.report.add("a file's rate into the guest", rate, "MiB/s")
            assert size == str(mebibytes * MIB)
