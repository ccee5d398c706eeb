"""`zeish export`: a snapshot as one archive."""

import argparse
import os
from pathlib import Path

from zeish_kernel import settings
from zeish_kernel.archive import transfer
from zeish_kernel.archive.leaks import Search
from zeish_kernel.base.home import Home
from zeish_kernel.base.sizes import format_size
from zeish_kernel.cli import lookup, terminal
from zeish_kernel.cli.output import say, tell
from zeish_kernel.errors import ZeishError
from zeish_kernel.settings import known_keys
from zeish_kernel.settings.secrets import PLACEHOLDER
from zeish_kernel.store import scopes
from zeish_kernel.store.store import Store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="a name or an id")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", type=Path, help="the archive (default: SNAPSHOT.zeish)"
    )
    terminal.add_scope(parser)
    parser.add_argument("--without-image", action="store_true", help="for a home that has this very image")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    parser.add_argument("--with-secrets", action="store_true", help="go on if the snapshot holds a key")


def _known_values(store: Store, args: argparse.Namespace) -> dict[str, str]:
    """Each key's name, by its value: those of this shell, and of the settings here and beside the notebook."""
    scope, _ = lookup.snapshot(store, args.snapshot, args.scope)
    places = (
        Path(one.label) for one in scopes.listing(store) if one.id == scope and Path(one.label).exists()
    )
    variables, values = list(os.environ.items()), dict[str, str]()
    for folder in {Path.cwd(), *(place if place.is_dir() else place.parent for place in places)}:
        chosen = settings.load(folder)
        variables += chosen.variables().items()
        values |= {secret.credential: secret.name for secret in chosen.secrets if secret.credential}
    keys = {value: name for name, value in variables if known_keys.is_key(name, value)}
    return {value: name for value, name in (keys | values).items() if not value.startswith(PLACEHOLDER)}


def run(args: argparse.Namespace) -> int:
    with Store(Home()) as store:
        node = lookup.whole_snapshot(store, args.snapshot, args.scope)
        name = args.snapshot.partition("~")[0]
        path = args.file or Path(f"{name}.zeish")
        if path.exists() and not args.force:
            raise ZeishError(f"{path} exists", "name another file, or add --force")
        if not path.parent.is_dir():
            raise ZeishError(f"There is no folder {path.parent}", "make it first")
        search = None if args.with_secrets else Search(_known_values(store, args))
        with terminal.progress() as progress:
            transfer.export(
                store, node, name, path, image=not args.without_image, progress=progress, search=search
            )
    say(f"Wrote {path} ({format_size(path.stat().st_size)}).")
    tell("Warning: it holds the machine's whole memory and disk, with any secret that was ever in them.")
    return 0
