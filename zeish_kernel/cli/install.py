"""`zeish install`: the kernelspec, and all that its first start would otherwise wait for."""

import argparse
import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from zeish_kernel import kernelspec, settings
from zeish_kernel.base import host_packages
from zeish_kernel.base.home import Home
from zeish_kernel.cli import lookup, terminal
from zeish_kernel.errors import HostError, SettingsError
from zeish_kernel.images.debian import mirrors
from zeish_kernel.kernel import origins
from zeish_kernel.machine import choice
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store

SCOPE = "kernelspecs"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="the kernelspec's name (default: zeish, or zeish-IMAGE)")
    parser.add_argument("--display-name", help="what the launcher shows")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--prefix", help="install under this prefix, not for this user")
    where.add_argument(
        "--sys-prefix", dest="prefix", action="store_const", const=sys.prefix, help="in this environment"
    )
    parser.add_argument(
        "--from-snapshot", metavar="SNAPSHOT", help="start every kernel warm from this snapshot"
    )
    lookup.add_scope(parser)
    parser.add_argument(
        "--no-build", action="store_true", help="write the kernelspec only, as for a remote server"
    )
    parser.add_argument(
        "--system-packages", action="store_true", help="install missing system packages unasked"
    )
    terminal.add_settings(parser)


def run(args: argparse.Namespace) -> int:
    config = terminal.given_settings(args)
    chosen = settings.load(Path.cwd(), arguments=config)
    variant = args.from_snapshot or config.get("image", "default")
    variant = None if variant == "default" else variant
    name = args.name or ("zeish-" + re.sub(r"[^a-z0-9._-]", "-", variant.lower()) if variant else "zeish")
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]*", name):
        raise SettingsError(
            f"{name!r} can't name a kernelspec", "use ASCII letters, digits, `_`, `.` and `-`"
        )
    if args.from_snapshot or not (args.no_build or _remote()):
        choice.check_host()
        _system_packages(unasked=args.system_packages)
        with Store(Home()) as store, terminal.progress() as progress:
            runtime = Runtime(store, chosen, Path.cwd(), label="zeish install", progress=progress)
            node = (
                lookup.whole_snapshot(store, args.from_snapshot, args.scope) if args.from_snapshot else None
            )
            config |= asyncio.run(_prepare(runtime, name.lower(), node))
        for notice in runtime.notices:
            print(notice, file=sys.stderr)
    display_name = args.display_name or f"Python (zeish {variant or 'microVM'})"
    folder = kernelspec.install(name, kernelspec.spec(display_name, config), prefix=args.prefix)
    print(f"Installed the kernel {display_name!r} in {folder}")
    return 0


def _remote() -> bool:

    return bool(os.environ.get("ZEISH_API_URL"))


async def _prepare(runtime: Runtime, name: str, node: Node | None) -> dict[str, Any]:
    """Returns what to add to the kernelspec's settings."""
    held = Ref(SCOPE, "held", name)
    if not node:
        choice.announce_emulation(runtime, (await origins.template(runtime)).manifest.platform.vmm)
        await runtime.store.call(names.drop, runtime.store, held)
        return {}
    if not node.memory:
        raise choice.mismatch(node, "it holds only a disk")
    await choice.loader(runtime, node)
    await runtime.store.call(names.add, runtime.store, held, node.id)
    await runtime.store.call(runtime.store.sync)
    return {"snapshot": node.id}


def _lacking() -> list[host_packages.Program]:
    return host_packages.missing() + ([] if mirrors.is_named() else [host_packages.DEBOOTSTRAP])


def _system_packages(*, unasked: bool) -> None:
    lacking = _lacking()
    if lacking and (command := host_packages.command(lacking)):
        print(f"Some system packages are missing. This installs them:\n  {command}", file=sys.stderr)
        if unasked or (sys.stdin.isatty() and input("Run it now? [y/N] ").strip().lower() in ("y", "yes")):
            subprocess.run(command, shell=True, check=False)
            lacking = _lacking()
    if any(program.required for program in lacking):
        programs = ", ".join(program.name for program in lacking)
        raise HostError(f"This host lacks {programs}", host_packages.cure(lacking))
