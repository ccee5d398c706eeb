"""`zeish snapshots`: list, move and remove snapshots, or take their files out."""

import argparse
import asyncio
from pathlib import Path
from typing import Any

from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.cli import lookup, terminal
from zeish_kernel.cli.output import print_json, say, tell
from zeish_kernel.errors import SnapshotDamaged, SnapshotNotFound, ZeishError
from zeish_kernel.magics.views import tree
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names, scopes
from zeish_kernel.store.store import Store

_FORMS = """zeish snapshots [NOTEBOOK] [--json]
       zeish snapshots mv OLD_NOTEBOOK NEW_NOTEBOOK
       zeish snapshots rm SNAPSHOT [--scope NOTEBOOK]
       zeish snapshots files SNAPSHOT FOLDER [--scope NOTEBOOK]"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = _FORMS
    parser.epilog = (
        "`mv` gives one notebook's snapshots to another, as after a copy or a move between disks. "
        "`files` writes out the plain files that a snapshot's machine made or changed."
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print JSON")
    terminal.add_scope(parser)


def run(args: argparse.Namespace) -> int:
    with Store(Home()) as store:
        match args.words:
            case ["mv", source, destination]:
                _move(store, source, destination)
            case ["rm", name]:
                scope, _ = lookup.snapshot(store, name, args.scope)
                count = names.remove(store, scope, name)
                say(f"Removed {count} snapshot{'s' * (count > 1)}. `zeish gc` frees the space now.")
            case ["files", name, folder]:
                _files(store, name, args.scope, Path(folder))
            case [] | [_] if args.words not in (["mv"], ["rm"], ["files"]):
                _list(store, next(iter(args.words), args.scope), as_json=args.json)
            case _:
                forms = "; ".join(line.strip() for line in _FORMS.splitlines())
                raise ZeishError(f"Can't read `{' '.join(args.words)}`", f"write one of {forms}")
        if args.words[:1] in (["mv"], ["rm"]):
            store.sync()
    return 0


def _move(store: Store, source: str, destination: str) -> None:
    origin = scopes.find(store, source)
    if not names.entries(store, origin):
        raise SnapshotNotFound(f"{source} has no snapshots", "`zeish snapshots` lists those that do")
    count = scopes.move(store, origin, scopes.find(store, destination))
    say(f"Moved {count} snapshot{'s' * (count > 1)} to {destination}.")


def _files(store: Store, name: str, scope: str | None, folder: Path) -> None:
    from zeish_kernel.archive import rescue

    node = lookup.whole_snapshot(store, name, scope)
    try:
        store.verify(node, memory=False)
    except SnapshotDamaged as error:
        tell(f"zeish: {error.cause}, so some of the files may be wrong.")
    chosen = settings.load(Path.cwd(), arguments={"network": "none"})
    with terminal.progress() as progress:
        runtime = Runtime(store, chosen, Path.cwd(), label="zeish snapshots files", progress=progress)
        count = asyncio.run(rescue.extract(runtime, node, folder))
    say(f"Wrote {count} files to {folder}.")


def _described(scope: scopes.Scope, entry: names.Entry) -> dict[str, Any]:
    platform, moment = entry.node.manifest.platform, entry.node.manifest.moment
    return {
        "id": entry.node.id,
        "scope": scope.id,
        "notebook": scope.label,
        "names": entry.names,
        "automatic": entry.automatic,
        "parent": entry.parent,
        "created": entry.node.created,
        "bytes": entry.bytes,
        "cell": moment.count,
        "message": moment.message,
        "vmm": f"{platform.vmm.name} {platform.vmm.version}",
        "image": platform.image_name,
    }


def _list(store: Store, only: str | None, *, as_json: bool) -> None:
    wanted = only and scopes.find(store, only)
    listed = {
        scope: names.entries(store, scope.id) for scope in scopes.listing(store) if wanted in (None, scope.id)
    }
    if as_json:
        print_json([_described(scope, entry) for scope, entries in listed.items() for entry in entries])
    else:
        lines = [
            line
            for scope, entries in listed.items()
            for line in ("", scope.label, *tree.text(entries).split("\n"))
        ]
        say(*lines[1:] or [tree.text([])])
