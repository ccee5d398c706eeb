"""`zeish gc`: free the space that no snapshot, machine or named image uses."""

import argparse
import contextlib
import os
import shutil

from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import locked
from zeish_kernel.base.sizes import format_size
from zeish_kernel.cli.output import print_json, say
from zeish_kernel.images import catalog, step_cache
from zeish_kernel.kernel import handover
from zeish_kernel.store import cold, gc, limit, memory_files, names, step_files
from zeish_kernel.store.store import RESERVE, Store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--automatic", action="store_true", help="also drop what %%undo and --keep have kept")
    parser.add_argument(
        "--templates", action="store_true", help="also drop the templates; each is rebuilt on use"
    )
    parser.add_argument(
        "--build-cache", action="store_true", help="also drop every cached step of a Dockerfile"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _space(home: Home) -> int:
    """What the store and the images take. Machines' folders are left out: they hold mounts and links."""
    total = 0
    for part in ("store", "images"):
        for folder, _, files in os.walk(home.path / part):
            for name in files:
                with contextlib.suppress(FileNotFoundError):
                    total += os.lstat(os.path.join(folder, name)).st_blocks * 512 * (name != "reserve")
    return total


def run(args: argparse.Namespace) -> int:
    home = Home()
    before = _space(home)
    # On a full disk the database needs this room even to record a removal.
    (home.path / "store" / "reserve").unlink(missing_ok=True)
    if shutil.disk_usage(home.folder()).free < RESERVE // 4:
        memory_files.delete_idle(home)
    with Store(home) as store:
        step_cache.trim(home, 0 if args.build_cache else step_cache.MOST_BYTES)
        store.mirror.audit()
        swept = handover.sweep(store)
        kinds = ["auto", "ended", "kept"] * args.automatic + ["template"] * args.templates
        names.drop_kinds(store, kinds)
        step_files.trim(store, 0 if args.automatic else step_files.MOST_BYTES)
        gc.collect(store, thorough=True)
        if cold.compress(store):
            gc.collect(store, thorough=True)
        limit.enforce(store, settings.load(store.folder).store_limit)
        with locked(store.folder / "gc.lock"):
            catalog.collect(home, gc.images_in_use(store))
    after = _space(home)
    if args.json:
        print_json({"freed": max(0, before - after), "used": after, "dead_machines": swept})
    else:
        say(f"Freed {format_size(max(0, before - after))}. Snapshots and images take {format_size(after)}.")
    return 0
