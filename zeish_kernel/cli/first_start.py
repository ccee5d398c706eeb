"""What `zeish install` does on a host that runs machines: all that a first kernel would otherwise wait for."""

import argparse
import asyncio
import subprocess
import sys
from pathlib import Path
from typing import Any

from zeish_kernel import kernelspec, settings
from zeish_kernel.base import apparmor, host_packages
from zeish_kernel.base.home import Home
from zeish_kernel.base.text import Aside
from zeish_kernel.cli import lookup, project, terminal
from zeish_kernel.cli.output import say, tell
from zeish_kernel.errors import HostError
from zeish_kernel.images.debian import mirrors
from zeish_kernel.kernel import templates
from zeish_kernel.machine import choice
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store
from zeish_kernel.vmm.jail import support

SCOPE = "kernelspecs"


def prepare(args: argparse.Namespace, config: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns what to add to the settings of the kernelspec `name`."""
    choice.check_host()
    home = Home()
    if args.project is not None:
        _prepare_project(home, args, config, name)
        return {}
    chosen = settings.load(Path.cwd(), arguments=config)
    _prepare_host(unasked=args.system_packages)
    with Store(home) as store, terminal.progress() as progress:
        runtime = Runtime(store, chosen, Path.cwd(), label="zeish install", progress=progress)
        node = lookup.whole_snapshot(store, args.from_snapshot, args.scope) if args.from_snapshot else None
        added = asyncio.run(_start(runtime, name, node))
    tell(*(notice for notice in runtime.notices if not isinstance(notice, Aside)))
    return added


def _prepare_project(home: Home, args: argparse.Namespace, config: dict[str, Any], name: str) -> None:
    found = project.find(home, args.project)
    chosen = settings.load(found.root, arguments=config, spec=kernelspec.settings_of(name))
    wanted = project.plan(found, chosen.workspace_root)
    _prepare_host(unasked=args.system_packages)
    with Store(home) as store, terminal.progress() as progress:
        project.build(found, wanted, chosen.image, progress)
        chosen.image = found.image
        runtime = Runtime(store, chosen, found.root, label="zeish install", progress=progress, project=found)
        asyncio.run(templates.template(runtime))
    tell(*(notice for notice in runtime.notices if not isinstance(notice, Aside)))
    say(f"Built {found.root / wanted.source} as the image {found.image}.")
    say(f"The project's new kernels use it, until `zeish image rm {found.image}`.")


async def _start(runtime: Runtime, name: str, node: Node | None) -> dict[str, Any]:
    """Returns what to add to the kernelspec's settings."""
    held = Ref(SCOPE, "held", name)
    if not node:
        choice.announce_emulation(runtime, (await templates.template(runtime)).manifest.platform.vmm)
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


def _offer(reason: str, command: str, *, unasked: bool) -> None:
    tell(reason, *f"  {command}".split("\n"))
    if unasked or (sys.stdin.isatty() and input("Run it now? [y/N] ").strip().lower() in ("y", "yes")):
        subprocess.run(command, shell=True, check=False)


def _prepare_host(*, unasked: bool) -> None:
    if (lacking := _lacking()) and (command := host_packages.command(lacking)):
        _offer("Some system packages are missing. This installs them:", command, unasked=unasked)
        lacking = _lacking()
    if (lack := support.find().no_tap) and lack.cure == apparmor.CURE:
        reason = (
            "AppArmor restricts user namespaces, so machines would have only HTTP and HTTPS. "
            "This lifts that for one launcher, which only you can run:"
        )
        _offer(reason, apparmor.command(), unasked=False)
    if any(program.required for program in lacking):
        programs = ", ".join(program.name for program in lacking)
        raise HostError(f"This host lacks {programs}", host_packages.cure(lacking))
