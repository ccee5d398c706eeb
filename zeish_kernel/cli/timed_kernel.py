"""A kernel behind a stock Jupyter client, whose cells are timed."""

from __future__ import annotations

import ast
import json
import queue
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import MachineError

_SECONDS = 120


class TimedKernel:
    start_seconds: float
    """From its launch to the reply to its first cell."""

    def __init__(self, client: BlockingKernelClient, pid: int) -> None:
        self._client = client
        self.pid = pid

    def run(self, code: str) -> float:
        """The seconds until it is idle again. A cell that fails raises."""
        began = time.perf_counter()
        self._execute(code)
        return time.perf_counter() - began

    def value(self, expression: str) -> Any:
        """The expression's `repr` must be a literal."""
        answer = self._execute("", user_expressions={"it": f"repr(({expression}))"})["user_expressions"]["it"]
        if answer["status"] != "ok":
            raise _failure(answer)
        return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))

    def _execute(self, code: str, **options: Any) -> dict[str, Any]:
        try:
            reply = self._client.execute_interactive(
                code, timeout=patience(_SECONDS), output_hook=lambda message: None, **options
            )
        except (TimeoutError, queue.Empty):
            raise MachineError(f"The kernel didn't answer in {patience(_SECONDS):.0f} s") from None
        if reply["content"]["status"] != "ok":
            raise _failure(reply["content"])
        return dict(reply["content"])


def _failure(content: dict[str, Any]) -> MachineError:
    text = f"{content.get('ename')}: {content.get('evalue')}"[:400]
    return MachineError("".join(letter if letter.isprintable() else " " for letter in text))


@contextmanager
def launch(spec: dict[str, Any], env: dict[str, str], cwd: Path | None = None) -> Iterator[TimedKernel]:
    """Start a kernelspec that isn't installed, by default in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "timed").mkdir()
        Path(folder, "timed", "kernel.json").write_text(json.dumps(spec))
        specs = KernelSpecManager(kernel_dirs=[folder])
        manager = KernelManager(kernel_name="timed", kernel_spec_manager=specs)
        (empty := Path(folder, "empty")).mkdir()
        began = time.perf_counter()
        manager.start_kernel(cwd=str(cwd or empty), env=env, stderr=subprocess.DEVNULL)
        client = manager.client()
        try:
            client.start_channels()
            try:
                client.wait_for_ready(timeout=patience(_SECONDS))
            except RuntimeError as error:
                raise MachineError(str(error)) from None
            kernel = TimedKernel(client, getattr(manager.provisioner, "pid", 0))
            kernel.run("pass")
            kernel.start_seconds = time.perf_counter() - began
            yield kernel
        finally:
            client.stop_channels()
            manager.shutdown_kernel()
