"""What one more idle sandbox costs a server's host: the memory that it shares with no other, and where that is."""

from __future__ import annotations

import re
import time
import warnings
from pathlib import Path

import serving
from kernels import hold
from report import MIB
from steps import Bench

from zeish_kernel import Sandbox
from zeish_kernel.base.sizes import private_memory
from zeish_kernel.machine import folders

CLONES = 4
IDLE_SECONDS = 60
# A wake has to find that generator among the objects, without un-sharing them.
STATE = f"{hold(64)}\nrows = [{{'a': [n]}} for n in range(100_000)]\nrng = np.random.default_rng()"
_MAPPING = re.compile(r"^(\w+)-\w+ (\S+) (.*)\n(?:.*\n)*?Anonymous: +(\d+)", re.MULTILINE)


def parts(pid: int) -> dict[str, int]:
    """A VMM's anonymous memory, in bytes. Page cache is left out even if only it maps that, as any may."""
    mappings = [
        (int(start, 16), rights, "shared/" in name, int(size) << 10)
        for start, rights, name, size in _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_text())
    ]
    stored = [start for start, _, is_stored, _ in mappings if is_stored]
    found = dict.fromkeys(("guest pages", "translated code", "the rest of the VMM"), 0)
    for start, rights, _, size in mappings:
        if stored[0] <= start <= stored[-1]:  # an overlay's zeros lie between, and have no file
            found["guest pages"] += size
        else:
            found["translated code" if rights.startswith("rwx") else "the rest of the VMM"] += size
    return found


def measure(bench: Bench) -> None:
    flags = [f"--{name}={value}" for name, value in {**bench.settings, "spares": 0}.items()]
    with (
        warnings.catch_warnings(action="ignore"),
        serving.server(*flags, f"--max-machines={CLONES + 1}") as (server, remote),
    ):

        def vmms() -> set[int]:
            return {one.vmm_pid for _, one in folders.running(bench.store.home) if one.pid == server.pid}

        def add(case: str, pids: set[int]) -> None:
            helpers = {child.pid for child in server.children(recursive=True)} - vmms()
            each = sum(map(private_memory, helpers)) // len(vmms())
            for pid in pids:
                sizes = {**parts(pid), "helpers": each}
                for part, size in {**sizes, "in all": sum(sizes.values())}.items():
                    bench.report.add(f"{case}: {part}", size / MIB, "MiB")

        with Sandbox.create(timeout=3600, **remote) as parent:
            assert not parent.run_code(STATE, timeout=3600).error
            boxes = parent.fork(count=CLONES, timeout=3600)
        clones = vmms()
        boxes.append(Sandbox.create(timeout=3600, **remote))
        cases = {"a clone": clones, "a new sandbox": vmms() - clones}
        for case, pids in cases.items():
            add(f"{case}, just woken", pids)
        for box in boxes:
            assert box.run_code("1", timeout=600).text == "1"
        time.sleep(IDLE_SECONDS)
        for case, pids in cases.items():
            add(f"{case}, after a cell and an idle minute", pids)
