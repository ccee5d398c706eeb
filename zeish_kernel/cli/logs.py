"""`zeish logs`."""

import argparse
import asyncio

from zeish_kernel.api import operations as ops
from zeish_kernel.api.records import LogEntry
from zeish_kernel.cli import target
from zeish_kernel.cli.output import print_json, say


def configure(parser: argparse.ArgumentParser) -> None:
    target.add(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


async def _entries(text: str) -> list[LogEntry]:
    async with target.opened(text) as (backend, name):
        return await backend.call(ops.GetLogs(sandbox_id=name))


def run(args: argparse.Namespace) -> int:
    entries = asyncio.run(_entries(args.target))
    if args.json:
        print_json(ops.adapter(list[LogEntry]).dump_python(entries, mode="json"))
    else:
        lines = [
            f"{one.timestamp.astimezone():%Y-%m-%d %H:%M:%S}  {one.kind:<8} {one.text}" for one in entries
        ]
        say(*lines or ["Its log is empty."])
    return 0
