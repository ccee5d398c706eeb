"""`zeish mcp`."""

import argparse
import asyncio
import signal
from importlib.util import find_spec

from zeish_kernel.base.tasks import Tasks
from zeish_kernel.cli import terminal
from zeish_kernel.errors import HostError

_REMOTE_LIFETIME = 2 * 3600
"""From its last use, so that a session that was killed leaves no sandbox on a server for good."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-sandboxes", type=int, default=16, metavar="N", help="at once (default: 16)")
    terminal.add_settings(parser)


async def _serve(args: argparse.Namespace) -> None:
    from zeish_kernel.api.shared_settings import server_address
    from zeish_kernel.mcp_server import tools
    from zeish_kernel.mcp_server.sandboxes import Sandboxes

    settings, lifetime = terminal.given_settings(args), _REMOTE_LIFETIME
    if not server_address():
        from zeish_kernel.sandboxes.isolation import settings_for

        settings["vmm"], lifetime = (await settings_for("mcp", settings)).vmm, 0
    boxes = Sandboxes(settings, args.max_sandboxes, lifetime)

    async def terminate() -> None:
        """The thread that reads stdin can't be cancelled, so there is no unwinding."""
        await boxes.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    tasks = Tasks()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: tasks.spawn(terminate()))
    try:
        await tools.build(boxes).run_stdio_async()
    finally:
        await boxes.close()


def run(args: argparse.Namespace) -> int:
    if not find_spec("mcp"):
        raise HostError("The mcp package is missing", "run `pip install 'zeish-kernel[mcp]'`")
    asyncio.run(_serve(args))
    return 0
