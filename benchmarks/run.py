"""Measures zeish-kernel beside its peers and the bare VMM. Prints a table, then one line of JSON."""

import argparse
import asyncio
import compileall
import os
import re
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import agents
import continuing
import data_folders
import density
import e2b_clients
import host_share
import neighbours
import project_files
import space
import steps
import time_travel
from report import Report
from targets import targets

from zeish_kernel import settings
from zeish_kernel.base import drivers
from zeish_kernel.base.home import Home
from zeish_kernel.base.sizes import format_size, host_memory
from zeish_kernel.kernel import templates
from zeish_kernel.machine import choice
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import gc
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Store
from zeish_kernel.vmm.registry import Choice

PARTS = (
    "start",
    "spares",
    "host",
    "cell",
    "run_all",
    "restart",
    "imports",
    "saving",
    "forks",
    "clones",
    "density",
    "disk",
    "history",
    "space",
    "restores",
    "continuing",
    "agents",
    "transfer",
    "data",
    "files",
    "travel",
    "e2b",
    "neighbours",
    "large",
)
LARGE = 5120


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vmm", default=os.environ.get("ZEISH_VMM", "auto"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sizes", type=numbers, default=[0, 128, 512, 1280], help="MiB held, between commas")
    parser.add_argument("--clones", type=numbers, default=[1, 8, 64])
    parser.add_argument("--transfer", type=int, default=1024, metavar="MIB")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--kishu", metavar="PYTHON", help="a Python that has kishu, ipykernel and NumPy")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write the plot, as docs/performance.png")
    return parser.parse_args()


def describe_host(vmm: Choice) -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    cpu = re.findall(r"model name\s*: (.*)", cpuinfo)[0]
    # Only an emulated Linux is told its clock's rate, as the tests' nested host is.
    emulated_host = "tsc_early_khz" in Path("/proc/cmdline").read_text()
    how = (
        "under emulation"
        if drivers.is_emulated(vmm.vmm.name)
        else "in an emulated host"
        if emulated_host
        else "on KVM"
    )
    return {
        "VMM": f"{choice.describe(vmm.vmm)}, {how}",
        "Host": f"{os.cpu_count()} cores of {cpu}, {format_size(host_memory())}",
    }


def compile_checkout() -> None:
    """As pip does for the peers. With PYTHONDONTWRITEBYTECODE set, each relay would compile it anew."""
    for folder in ("zeish_kernel", "provisioner", "guest"):
        compileall.compile_dir(Path(__file__).parent.parent / folder, quiet=1)


def main() -> None:
    args, loop = arguments(), asyncio.new_event_loop()
    compile_checkout()
    with Store(Home()) as store, tempfile.TemporaryDirectory() as folder:
        chosen = loop.run_until_complete(choice.choose(store.home, args.vmm, print))
        given = {"vmm": chosen.vmm.name, "memory": "2G", "vcpus": 1}

        def template(**changes: str) -> Node:
            runtime = Runtime(
                store, settings.load(Path(folder), arguments={**given, **changes}), Path(folder)
            )
            return loop.run_until_complete(templates.template(runtime))

        report = Report(describe_host(chosen))
        bench = steps.Bench(
            report, store, chosen.vmm, template(), given, Path(folder), args.repeats, args.kishu, loop
        )

        def large() -> None:
            if chosen.vmm.name == "qemu":
                bigger = replace(bench, template=template(memory="8G"), settings={**given, "memory": "8G"})
                steps.saving(bigger, LARGE, 1)

        parts = {
            "saving": lambda: [steps.saving(bench, size, args.repeats) for size in args.sizes],
            "forks": lambda: steps.forks(bench, args.clones),
            "clones": lambda: steps.clones(bench, args.clones),
            "density": lambda: density.measure(bench),
            "transfer": lambda: steps.transfer(bench, args.transfer),
            "data": lambda: data_folders.measure(bench, args.transfer),
            "files": lambda: project_files.measure(bench),
            "travel": lambda: time_travel.measure(bench),
            "e2b": lambda: e2b_clients.measure(bench),
            "neighbours": lambda: neighbours.measure(bench),
            "host": lambda: host_share.measure(bench),
            "space": lambda: space.measure(bench),
            "restores": lambda: space.restores(bench),
            "continuing": lambda: continuing.measure(bench),
            "agents": lambda: agents.measure(bench),
            "large": large,
        }
        failed = []
        for part in args.only:
            print(part, file=sys.stderr, flush=True)
            try:
                parts[part]() if part in parts else getattr(steps, part)(bench)
            except Exception:  # the other parts' figures are still worth having
                traceback.print_exc()
                failed.append(part)
            gc.collect(store)
    print(report.markdown(targets(chosen.vmm.name)), report.json(targets(chosen.vmm.name)), sep="\n\n")
    if args.plot:
        report.plot(args.plot, args.sizes + [LARGE] * ("large" in args.only), args.clones)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
