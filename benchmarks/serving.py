"""A `zeish serve` on loopback."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import psutil

ZEISH = [sys.executable, "-m", "zeish_kernel"]


@contextlib.contextmanager
def server(*flags: str, key: str = "") -> Iterator[tuple[psutil.Process, dict[str, Any]]]:
    """Its process, and the SDK's arguments for it."""
    argv = [
        *ZEISH,
        "serve",
        "--port",
        "0",
        "--name",
        "benchmark",
        "--no-pause-on-stop",
        "--rate-limit",
        "100000",
    ]
    env = {**os.environ, "ZEISH_API_KEY": (key := key or os.urandom(24).hex())}
    with subprocess.Popen([*argv, *flags], env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield (
                psutil.Process(process.pid),
                {"api_url": process.stdout.readline().split()[-1], "api_key": key},
            )
        finally:
            process.terminate()


def peak_mib(process: psutil.Process) -> float:
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM:")) / 1024
