"""`zeish ps`: this user's running machines, and the kernels that have none here."""

import argparse
import asyncio
import time

from zeish_kernel.base import control, sizes
from zeish_kernel.base.home import Home
from zeish_kernel.base.sizes import format_size
from zeish_kernel.cli import terminal
from zeish_kernel.cli.output import print_json
from zeish_kernel.machine import folders
from zeish_kernel.magics.views.markup import age, one_line

_AWAY = {"kernel": "asleep", "remote": "remote"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def private_memory(pid: int) -> int:
    """What a VMM holds that it shares with no other machine."""
    try:
        return sizes.private_memory(pid)
    except OSError:
        return 0


def run(args: argparse.Namespace) -> int:
    machines = sorted(folders.running(Home()), key=lambda entry: entry[1].started)
    others = [
        one for one in asyncio.run(control.targets(Home())) if not one.machine and one.role != "sandbox"
    ]
    machines += [
        (one.id, folders.Record(one.label, _AWAY[one.role], one.pid, "", "", 0, 0, "", [])) for one in others
    ]
    if args.json:
        shown = ("label", "role", "pid", "vmm", "vmm_pid", "image", "memory", "started")
        print_json(
            [
                {
                    "id": name,
                    **{key: getattr(record, key) for key in shown},
                    "private_memory": private_memory(record.vmm_pid),
                }
                for name, record in machines
            ]
        )
        return 0
    rows = [
        (
            name[:8],
            record.role,
            str(record.pid),
            record.vmm,
            record.image,
            f"{format_size(private_memory(record.vmm_pid))} of {format_size(record.memory)}"
            * bool(record.memory),
            age(time.time() - record.started) if record.started else "",
            one_line(record.label, 200),
        )
        for name, record in machines
    ]
    terminal.print_table(
        ("ID", "ROLE", "PID", "VMM", "IMAGE", "MEMORY", "UP", "OF"), rows, "No machine is running."
    )
    return 0
