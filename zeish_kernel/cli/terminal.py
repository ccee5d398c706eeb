"""What the subcommands share: the flags for settings, listings, and a progress display."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from zeish_kernel.base.progress import Progress, paced
from zeish_kernel.base.text import printable
from zeish_kernel.cli.output import say, tell
from zeish_kernel.magics.views.markup import text_table
from zeish_kernel.settings import Settings


def add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings")
    for name, trait in Settings.class_traits().items():
        if name != "snapshot":
            group.add_argument(
                f"--{name.replace('_', '-')}", dest=name, metavar="VALUE", help=trait.help.replace("%", "%%")
            )


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(args, name, None) for name in Settings.class_trait_names()}
    return {name: value for name, value in values.items() if value is not None}


def print_table(heads: Sequence[str], rows: Sequence[Sequence[str]], empty: str) -> None:
    say(*text_table([heads, *rows]).split("\n") if rows else [empty])


@contextmanager
def progress() -> Iterator[Progress]:
    """A spinner on a terminal, and plain lines in a log."""
    began = time.monotonic()
    if not sys.stderr.isatty():
        yield paced(lambda step: tell(f"[{time.monotonic() - began:4.0f} s] {step}"))
        return
    from rich.console import Console
    from rich.progress import Progress as Display
    from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Display(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("Starting")
        yield lambda step: display.update(task, description=printable(step))


def add_scope(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scope", metavar="NOTEBOOK", help="whose snapshot, if several have one of that name"
    )
