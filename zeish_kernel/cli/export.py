"""`zeish export`: a snapshot as one archive."""

import argparse
from pathlib import Path

from zeish_kernel.archive import transfer
from zeish_kernel.base.home import Home
from zeish_kernel.base.sizes import format_size
from zeish_kernel.cli import lookup, terminal
from zeish_kernel.cli.output import say, tell
from zeish_kernel.errors import ZeishError
from zeish_kernel.store.store import Store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="a name or an id")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", type=Path, help="the archive (default: SNAPSHOT.zeish)"
    )
    terminal.add_scope(parser)
    parser.add_argument("--without-image", action="store_true", help="for a home that has this very image")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def run(args: argparse.Namespace) -> int:
    with Store(Home()) as store:
        node = lookup.whole_snapshot(store, args.snapshot, args.scope)
        name = args.snapshot.partition("~")[0]
        path = args.file or Path(f"{name}.zeish")
        if path.exists() and not args.force:
            raise ZeishError(f"{path} exists", "name another file, or add --force")
        if not path.parent.is_dir():
            raise ZeishError(f"There is no folder {path.parent}", "make it first")
        with terminal.progress() as progress:
            transfer.export(store, node, name, path, image=not args.without_image, progress=progress)
    say(f"Wrote {path} ({format_size(path.stat().st_size)}).")
    tell("Warning: it holds the machine's whole memory and disk, with any secret that was ever in them.")
    return 0
