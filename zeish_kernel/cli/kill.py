"""`zeish kill`."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import SandboxNotFoundException
from zeish_kernel.base.home import Home
from zeish_kernel.cli import target
from zeish_kernel.cli.output import say


def configure(parser: argparse.ArgumentParser) -> None:
    target.add(parser)


async def _kill(text: str) -> None:
    async with target.opened(text) as (backend, name):
        await backend.call(ops.GetSandbox(sandbox_id=name))
        with contextlib.suppress(SandboxNotFoundException):  # a kernel's process ends with it
            await backend.call(ops.KillSandbox(sandbox_id=name))


def _kill_vmm(text: str) -> bool:
    """For a fork's clone, a spare, or a machine whose process doesn't answer."""
    from zeish_kernel.machine import folders

    found = [record for name, record in folders.running(Home()) if len(text) >= 8 and name.startswith(text)]
    if is_known := len(found) == 1 and found[0].vmm_pid > 0:
        os.kill(found[0].vmm_pid, signal.SIGKILL)
    return is_known


def run(args: argparse.Namespace) -> int:
    try:
        asyncio.run(_kill(args.target))
    except target.NoTarget:
        if sys.platform != "linux" or not _kill_vmm(args.target):
            raise
    say(f"Ended {args.target}.")
    return 0
