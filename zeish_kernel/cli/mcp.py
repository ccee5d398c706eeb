"""`zeish mcp`."""

from __future__ import annotations

import argparse
import asyncio
import functools
import signal
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from zeish_kernel import settings
from zeish_kernel.api.shared_settings import SDK_DEFAULTS, server_address
from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.cli import terminal
from zeish_kernel.cli.output import say
from zeish_kernel.errors import HostError, RequestRefused
from zeish_kernel.settings import roots

if TYPE_CHECKING:
    from zeish_kernel.mcp_server.sandboxes import Sandboxes
    from zeish_kernel.mcp_server.source import Source


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--notebook", type=Path, metavar="PATH", help="work on a clone of this notebook")
    parser.add_argument("--snapshot", dest="start", metavar="SNAPSHOT", help="start from this name or id")
    terminal.add_scope(parser)
    parser.add_argument(
        "--session", metavar="NAME", help="keep the sandboxes and snapshots for the next start"
    )
    parser.add_argument("--forget", action="store_true", help="delete what that session has kept, and exit")
    parser.add_argument("--max-sandboxes", type=int, default=16, metavar="N", help="at once (default: 16)")
    terminal.add_settings(parser)


def _source(args: argparse.Namespace) -> Source:
    from zeish_kernel.mcp_server.source import Source

    notebook = args.notebook and args.notebook.expanduser().resolve()
    if notebook and not notebook.is_file():
        raise RequestRefused(f"There is no notebook {notebook}", "give its whole path")
    source = Source(terminal.given_settings(args), notebook, args.start or "", args.session or "")
    if not source.is_remote and not args.forget:
        from zeish_kernel.cli import lookup
        from zeish_kernel.sandboxes.isolation import settings_for
        from zeish_kernel.store.store import Store

        source.settings["vmm"] = asyncio.run(settings_for("mcp", source.settings)).vmm
        if source.snapshot and not notebook:
            with Store(Home()) as store:
                source.snapshot = lookup.whole_snapshot(store, source.snapshot, args.scope).id
    return source


def _place(source: Source) -> str:
    if source.notebook:
        return str(source.notebook)
    if address := server_address():
        return address[0]
    chosen = settings.load(Path.cwd(), arguments=source.settings, defaults=SDK_DEFAULTS)
    has_project = chosen.workspace != "none"
    return (
        str(roots.workspace_root(Path.cwd().resolve(), chosen.workspace_root))
        if has_project
        else "no project"
    )


async def _serve(boxes: Sandboxes) -> None:
    from zeish_kernel.mcp_server import tools

    async def terminate() -> None:
        """The thread that reads stdin can't be cancelled, so there is no unwinding."""
        await asyncio.shield(close())
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    tasks = Tasks()
    close = functools.cache(lambda: tasks.spawn(boxes.close()))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: tasks.spawn(terminate()))
    try:
        await tools.build(boxes).run_stdio_async()
    finally:
        await close()


def run(args: argparse.Namespace) -> int:
    if not find_spec("mcp"):
        raise HostError("The mcp package is missing", "run `pip install 'zeish-kernel[mcp]'`")
    from zeish_kernel.mcp_server.record import Record, RecordFile
    from zeish_kernel.mcp_server.sandboxes import Sandboxes

    source, file = _source(args), RecordFile(Home(), args.session) if args.session is not None else None
    place = _place(source) if file else ""
    record = file.read(place) if file else Record()
    boxes = Sandboxes(source, args.max_sandboxes, record, file)
    if file and record.place != place and not (args.forget and "://" not in record.place + place):
        raise RequestRefused(
            f"The session {file.name} is for {record.place}, and this start for {place}",
            "start it as before, or name another",
        )
    if not args.forget:
        asyncio.run(_serve(boxes))
    elif file:
        asyncio.run(boxes.forget())
        file.remove()
        say(f"Deleted the session {file.name}.")
    else:
        raise RequestRefused("--forget needs a session", "add --session NAME")
    return 0
