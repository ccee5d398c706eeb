"""The host's share of a start, a restore and a clone: all that isn't the guest's computing, by phase.

Until its VMM has loaded, no guest runs, so each phase up to there is timed by the clock. From there to the first
reply the host's part is its CPU time.
"""

from __future__ import annotations

import asyncio
import contextlib
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any
from unittest import mock

from kernels import Running, hold, settle
from steps import Bench

from zeish_kernel import magics, settings
from zeish_kernel.kernel import origins, templates
from zeish_kernel.kernel.kernel import ask
from zeish_kernel.kernel.message import execute_request
from zeish_kernel.kernel.origins import prepare_memory
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine import choice
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Moment, Node
from zeish_kernel.vmm.disks import serving
from zeish_kernel.vmm.launch import Launcher
from zeish_kernel.workspace import Workspace

_IMPORTS = (
    "import os, zeish_provisioner.sockets, zeish_provisioner.relay, zeish_provisioner.local; os._exit(0)"
)


class Phases:
    """Each moment counts for the innermost phase."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.cpu_at_load = 0.0

    def timing(self, owner: Any, name: str, phase: str) -> Any:
        original = getattr(owner, name)

        async def timed(*arguments: Any, **options: Any) -> Any:
            began, inner = time.perf_counter(), self.seconds.total()
            try:
                return await original(*arguments, **options)
            finally:
                self.seconds[phase] += time.perf_counter() - began - (self.seconds.total() - inner)
                self.cpu_at_load = time.process_time()

        return mock.patch.object(owner, name, timed)

    @contextlib.contextmanager
    def measuring(self, vmm: str) -> Iterator[None]:
        with (
            self.timing(templates, "template", "finding the template"),
            self.timing(Machine, "start", "the store"),
            self.timing(Launcher, "launch", "the jail and its network"),
            self.timing(serving, "serve", "the disk's export"),
            self.timing(choice.driver_class(vmm), "load", "the VMM's start and load"),
        ):
            yield
        self.seconds["serving the wake and the cell"] = time.process_time() - self.cpu_at_load


def measure(bench: Bench) -> None:
    for _ in range(bench.repeats):
        settle()
        with Running.local(bench.folder) as local:
            bench.report.add("local start, beside the host's share", local.start_seconds)
        settle()
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", _IMPORTS], check=True)
        bench.report.add("a relay's imports", time.perf_counter() - began)
    bench.wait(_in_one_process(bench))


async def _in_one_process(bench: Bench) -> None:
    given = settings.load(bench.folder, arguments={**bench.settings, "autosnapshot": "off"})
    runtime = Runtime(bench.store, given, bench.folder)

    async def record(step: str, start: Callable[[], Awaitable[Machine]], plus: float = 0) -> None:
        for _ in range(bench.repeats):
            await asyncio.to_thread(settle)
            with (phases := Phases()).measuring(bench.vmm.name):
                machine = await start()
            await machine.stop()
            for phase, seconds in phases.seconds.items():
                bench.report.add(f"{step}: {phase}", seconds)
            bench.report.add(f"the host's share of a {step}", phases.seconds.total() + plus)

    async def copy(node: Node, reason: str) -> Machine:
        workspace, role = Workspace(runtime), "clone" if reason == "clone" else "kernel"
        guest = await origins.load(runtime, workspace, node, reason, role=role)
        assert guest.kernel
        await ask(guest.kernel, "shell", execute_request("1"))
        return guest.machine

    imports = bench.report.figures["a relay's imports"].median
    await record("start", lambda: templates.from_template(runtime, lambda node: copy(node, "new")), imports)
    session = Session(runtime, magics.Magics(), scope="benchmark-share")
    try:
        await session.start()
        await session.default.run(hold(512))
        node = await session.machine.snapshot(Moment)
        await record("restore", lambda: copy(node, "restore"))
        await prepare_memory(runtime, node, 8)
        await record("clone", lambda: copy(node, "clone"))
    finally:
        await session.shutdown()
