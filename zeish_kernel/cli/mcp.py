"""`zeish mcp`."""

import argparse
import asyncio
from importlib.util import find_spec

from zeish_kernel.cli import terminal
from zeish_kernel.errors import HostError

_REMOTE_LIFETIME = 2 * 3600
"""From its last use, so that a session that was killed leaves no sandbox on a server for good."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-sandboxes", type=int, default=16, metavar="N", help="at once (default: 16)")
    terminal.add_settings(parser)


async def _serve(args: argparse.Namespace) -> None:
    from zeish_kernel.mcp_server import tools
    from zeish_kernel.mcp_server.sandboxes import Sandboxes
    from zeish_kernel.sdk.shared_settings import server_address

    settings, lifetime = terminal.given_settings(args), _REMOTE_LIFETIME
    if not server_address():
        from zeish_kernel.sdk.isolation import settings_for

        settings["vmm"], lifetime = (await settings_for("mcp", settings)).vmm, 0
    boxes = Sandboxes(settings, args.max_sandboxes, lifetime)
    try:
        await tools.build(boxes).run_stdio_async()
    finally:
        await boxes.close()


def run(args: argparse.Namespace) -> int:
    if not find_spec("mcp"):
        raise HostError("The mcp package is missing: run `pip install 'zeish-kernel[mcp]'`.")
    asyncio.run(_serve(args))
    return 0
