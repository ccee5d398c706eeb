"""Starts a stock ipykernel, with the magics loaded."""

from __future__ import annotations

import os
import sys

from ipykernel.kernelapp import IPKernelApp

from zeish_guest import local
from zeish_guest.preloading import waiting
from zeish_guest.shell import (
    agent,
    cell_events,
    host,
    import_listing,
    interrupts,
    magics,
    own,
    randomness,
    replies,
    results,
    streams,
    workers,
)


def prepare() -> None:
    """What must be done before any of the user's modules is imported."""
    sys.path.append(sys.path.pop(0))
    import_listing.install()
    randomness.watch_seeding()
    workers.reach_spawned()
    waiting.install()


def run(arguments: list[str]) -> None:
    """`arguments` are the kernel's folder, and then ipykernel's own."""
    folder, *options = arguments
    sys.argv = ["ipykernel_launcher.py", *options]
    streams.open_shared(folder)
    app = IPKernelApp.instance()
    app.initialize(
        [
            *options,
            f"--IPKernelApp.outstream_class={streams.__name__}.Stream",
            # On disk, history would add to every snapshot, and fail every cell once the disk is full.
            "--HistoryManager.hist_file=:memory:",
        ]
    )
    streams.install(app)
    replies.install(app)
    interrupts.install(app.kernel)
    workers.reach_forked()
    assert app.shell
    magics.install(app.shell)
    host.install(app.shell, os.path.basename(folder).partition(".")[0])
    cell_events.install(app.shell)
    results.install(app.shell)
    own.install(app)
    agent.start(app.shell, f"{folder}/{local.AGENT}")
    app.start()


def main() -> None:
    prepare()
    run(sys.argv[1:])
