"""`zeish import`: an archive's snapshot, into this store."""

import argparse
from pathlib import Path

from zeish_kernel.archive import transfer
from zeish_kernel.base.home import Home
from zeish_kernel.cli import terminal
from zeish_kernel.cli.output import say
from zeish_kernel.errors import ZeishError
from zeish_kernel.store import scopes
from zeish_kernel.store.store import Store

DEFAULT_SCOPE = "imported"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="what `zeish export` wrote")
    parser.add_argument("--scope", metavar="NOTEBOOK", help="the notebook or the scope that gets it")
    parser.add_argument("--name", help="its name there (default: the one it was exported by)")


def run(args: argparse.Namespace) -> int:
    with Store(Home()) as store, terminal.progress() as progress:
        scope = args.scope or DEFAULT_SCOPE
        if args.scope and Path(scope).exists():
            scope = scopes.of_path(store, Path(scope))
        elif scope.endswith(".ipynb"):
            raise ZeishError(f"There is no notebook {scope}", "save it first")
        name, node = transfer.import_(store, args.file, scope, args.name, progress)
    say(f"Imported {name} ({node.id}).")
    if args.scope:
        say(f"In {args.scope}, `%restore {name}` goes on from it.")
    else:
        say(f"Use `zeish install --from-snapshot {node.id[:8]}`, or `zeish snapshots mv {scope} NOTEBOOK`.")
    return 0
