"""`zeish exec`."""

import argparse
import asyncio
import os

from zeish_kernel.api import operations as ops
from zeish_kernel.cli import attached, target
from zeish_kernel.errors import RequestRefused


def configure(parser: argparse.ArgumentParser) -> None:
    target.add(parser)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="a program and its arguments"
    )


async def execute(text: str, argv: list[str]) -> int:
    async with target.opened(text) as (backend, name):
        command = ops.RunProcess(sandbox_id=name, argv=argv, stdin=not os.isatty(0), timeout=0)
        return await attached.run(backend, command, attached.Input() if command.stdin else None)


def run(args: argparse.Namespace) -> int:
    if not (argv := args.command[args.command[:1] == ["--"] :]):
        raise RequestRefused("The command is missing", "write `zeish exec TARGET -- COMMAND...`")
    return asyncio.run(execute(args.target, argv))
