"""Starts a stock ipykernel, with the magics loaded."""

from __future__ import annotations

import contextlib
import importlib
import sys

from ipykernel.kernelapp import IPKernelApp

from zeish_guest import local
from zeish_guest.shell import agent, host, magics, randomness, throttle


def main() -> None:
    """The arguments are modules to import ahead of the user."""
    preload = sys.argv[1:]
    sys.argv = ["ipykernel_launcher.py", "-f", local.CONNECTION_FILE]
    sys.path.append(sys.path.pop(0))
    randomness.watch_seeding()
    app = IPKernelApp.instance()
    app.initialize(
        [
            *sys.argv[1:],
            f"--IPKernelApp.outstream_class={throttle.__name__}.ThrottledStream",
            # On disk, history would add to every snapshot, and fail every cell once the disk is full.
            "--HistoryManager.hist_file=:memory:",
        ]
    )
    throttle.install(app)
    assert app.shell
    magics.install(app.shell)
    host.install(app.shell)
    for module in preload:
        with contextlib.suppress(Exception):  # the user's own import will say what is wrong
            importlib.import_module(module)
    agent.start(app.shell)
    app.start()
