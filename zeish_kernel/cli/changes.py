"""`zeish changes`: lists, applies and discards the changes that are held in this folder's project."""

import argparse
import os
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.cli.output import print_json, say
from zeish_kernel.errors import RequestRefused
from zeish_kernel.workspace import earlier, reports, review, rules
from zeish_kernel.workspace.host_tree import HostTree
from zeish_kernel.workspace.layout import EARLIER, Layout


@dataclass
class Terminal:
    """A workspace's `User`."""

    settings: settings.Settings
    folder: Path
    notebook: Path | None = None
    home: Home = field(default_factory=Home)

    def notify(self, text: str) -> None:
        say(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["apply", "discard"], help="by default, list them")
    parser.add_argument("paths", nargs="*", metavar="PATH", help="files or folders (default: all)")
    parser.add_argument("--diff", action="store_true", help="show what each changes")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    user = Terminal(settings.load(Path.cwd()), Path.cwd())
    host = HostTree(user, Layout.of(user.folder, None, user.settings.workspace_root))
    try:
        if args.action:
            _settle(host, args)
        else:
            with host.current():
                _list(host, args)
        return 0
    finally:
        host.close()


def _list(host: HostTree, args: argparse.Namespace) -> None:
    held = review.listing(host.project)
    host.ledger.note("shown", [one.version for one in held])
    if args.json:
        diffs = ({"diff": review.diff(host.project, one)} if args.diff else {} for one in held)
        print_json([asdict(one) | diff for one, diff in zip(held, diffs, strict=True)])
    else:
        say(*review.table(held, host.project, diffs=args.diff) or ["No change is held."])


def _from_root(host: HostTree, typed: str) -> str:
    """A path is from this folder, or else as the list shows it."""
    root = host.project.layout.root
    paths = [Path(os.path.abspath(start / Path(os.path.expanduser(typed)))) for start in (Path.cwd(), root)]
    if not (
        inside := ["/".join(path.relative_to(root).parts) for path in paths if path.is_relative_to(root)]
    ):
        raise RequestRefused(
            f"{typed} is outside the project {root}", "run this in the project that holds it"
        )
    return next((path for path in inside if review.at(host.project, path)), inside[0])


def _settle(host: HostTree, args: argparse.Namespace) -> None:
    with host.current() as project:
        chosen = review.chosen(project, [_from_root(host, path) for path in args.paths] or [""])
        shown = set(host.ledger.note("shown") or ())
        unseen = [one for one in chosen if one.version not in shown and args.action == "apply"]
        diffs = review.table(unseen, project, diffs=True) if sys.stdin.isatty() else []
    if diffs:
        if input("\n".join([*diffs, "Apply this? [y/N] "])).strip().lower() not in ("y", "yes"):
            raise RequestRefused("Nothing was applied.")
    elif unseen:
        cause = f"Nothing was applied, as no list has shown {reports.some([one.path for one in unseen])} as it is now"
        raise RequestRefused(cause, "look with `zeish changes --diff`, and apply again")
    with host.current():
        review.settle(host, chosen, apply=args.action == "apply")
    for one in chosen:
        say(f"{'applied' if args.action == 'apply' else 'discarded'}: {one.verb} {rules.printable(one.path)}")
    if chosen and (args.action == "discard" or any(one.verb != "add" for one in chosen)):
        layout = host.project.layout
        say(
            f"What was displaced stays in {layout.from_notebook(layout.out)}/{EARLIER}/ for {earlier.DAYS} days."
        )
    elif not chosen:
        say("No change is held.")
