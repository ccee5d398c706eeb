"""What E2B's client costs beside our own, and what many sandboxes at once cost a server."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
from steps import Bench

AT_ONCE = 32


@contextlib.contextmanager
def _server(vmm: str) -> Iterator[tuple[psutil.Process, dict[str, Any]]]:
    key = os.urandom(24).hex()
    argv = [sys.executable, "-m", "zeish_kernel", "serve", "--port", "0", "--vmm", vmm, "--name", "benchmark"]
    argv += ["--max-machines", str(AT_ONCE), "--rate-limit", "100000"]
    with subprocess.Popen(
        argv, env={**os.environ, "ZEISH_API_KEY": key}, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout
            yield (
                psutil.Process(server.pid),
                {"api_url": server.stdout.readline().split()[-1], "api_key": key},
            )
        finally:
            server.terminate()


def measure(bench: Bench) -> None:
    from e2b_code_interpreter import Sandbox as E2BSandbox

    from zeish_kernel import EmulationWarning, Sandbox

    warnings.simplefilter("ignore", EmulationWarning)
    with _server(bench.vmm.name) as (server, access):
        theirs = {**access, "sandbox_url": access["api_url"], "request_timeout": 900}
        with Sandbox.create(timeout=0, **access) as ours:
            same = E2BSandbox.connect(ours.sandbox_id, **theirs)
            for _ in range(20 * bench.repeats):
                for name, box in (("run_code, our remote SDK", ours), ("run_code, E2B's client", same)):
                    began = time.perf_counter()
                    assert box.run_code("1").text == "1"
                    bench.report.add(name, time.perf_counter() - began)

        def use(box: Any, number: int) -> bool:
            box.files.write("/tmp/n", str(number))
            said = (
                box.commands.run("cat /tmp/n", timeout=0).stdout,
                box.run_code("open('/tmp/n').read()").text,
            )
            return said == (str(number),) * 2

        with ThreadPoolExecutor(AT_ONCE) as pool:
            boxes = list(
                pool.map(lambda _: E2BSandbox.create("default", timeout=3600, **theirs), range(AT_ONCE))
            )
            bench.report.add(
                "sandboxes that answer, of 32 at once", sum(pool.map(use, boxes, range(AT_ONCE))), ""
            )
            bench.report.add("the server's memory with 32", server.memory_info().rss / (1 << 20), "MiB")
