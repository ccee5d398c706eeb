"""What E2B's client costs beside our own, and what many sandboxes at once cost a server."""

from __future__ import annotations

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import serving
from steps import Bench

AT_ONCE = 32


def measure(bench: Bench) -> None:
    from e2b_code_interpreter import Sandbox as E2BSandbox

    from zeish_kernel import EmulationWarning, Sandbox

    warnings.simplefilter("ignore", EmulationWarning)
    with serving.server("--vmm", bench.vmm.name, "--max-machines", str(AT_ONCE)) as (server, access):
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
