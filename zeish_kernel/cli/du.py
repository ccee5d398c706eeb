"""`zeish du`: what takes the space, by notebook and by kind."""

import argparse
from dataclasses import asdict

from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.base.sizes import format_size
from zeish_kernel.cli import terminal
from zeish_kernel.cli.output import print_json, say
from zeish_kernel.machine import home_usage
from zeish_kernel.magics.views.markup import one_line
from zeish_kernel.store.store import Store

_COLUMNS = ("named", "automatic", "kept", "held")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(args: argparse.Namespace) -> int:
    with Store(Home()) as store:
        found = home_usage.measure(store, settings.load(store.folder).store_limit)
    if args.json:
        print_json(asdict(found))
        return 0
    rows = [
        (
            *(format_size(sizes[kind]) if kind in sizes else "-" for kind in _COLUMNS),
            format_size(sum(sizes.values())),
            one_line(label, 200),
        )
        for label, sizes in found.notebooks.items()
    ]
    terminal.print_table((*map(str.upper, _COLUMNS), "TOTAL", "NOTEBOOK"), rows, "No notebook has snapshots.")
    say("")
    terminal.print_table(
        ("KIND", "SIZE"), [(kind, format_size(size)) for kind, size in found.kinds.items()], ""
    )
    say(
        "",
        f"{store.home.path} takes {format_size(found.total)}. Automatic snapshots, templates and memory files "
        f"take {format_size(found.limited)} of their {format_size(found.limit)} (`store_limit`).",
    )
    return 0
