"""Which VMM to use, how large a machine to make, and what can load a snapshot."""

from __future__ import annotations

import asyncio
import os
import sys
from dataclasses import replace
from typing import NamedTuple

from zeish_guest import wire
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.base.sizes import host_memory
from zeish_kernel.errors import HostError, SnapshotMismatch
from zeish_kernel.images import catalog, linux
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings
from zeish_kernel.store.records import Hardware, Node, Platform, Vmm
from zeish_kernel.vmm import qemu
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.jail import support
from zeish_kernel.vmm.probe import probe

GIB = 1 << 30


class Choice(NamedTuple):
    vmm: Vmm
    reason: str


def check_host() -> None:
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        raise HostError(
            "Machines run only on Linux on x86-64",
            "run `zeish serve` on such a host, and set ZEISH_API_URL and ZEISH_API_KEY here",
        )


def driver_class(name: str) -> type[Driver]:
    if name == "qemu":
        return qemu.Qemu
    from zeish_kernel.vmm.firecracker import Firecracker

    return Firecracker


async def choose(home: Home, wanted: str, progress: Progress) -> Choice:
    check_host()
    if wanted == "qemu":
        return Choice(qemu.find(home), "the `vmm` setting asks for it")
    verdict = await probe(home, progress)
    if verdict.vmm:
        return Choice(verdict.vmm, verdict.reason)
    if wanted == "firecracker":
        raise HostError(f"The `vmm` setting asks for Firecracker, but {verdict.reason}. {verdict.cure}")
    return Choice(qemu.find(home), verdict.reason)


def size(settings: Settings, vmm: Vmm) -> tuple[int, int]:
    """Memory and CPUs. `auto` is half the host, rounded down to a power of two so that it stays the same."""
    memory = min(max(1 << (host_memory() // 2).bit_length() - 1, GIB), 64 * GIB)
    if vmm.name == "firecracker":
        from zeish_kernel.vmm.firecracker import versions

        memory = min(memory, versions.max_memory(versions.Version.parse(vmm.version)) or memory)
    vcpus = min(max(1, (os.cpu_count() or 1) // 2), 8)
    return settings.memory or memory, settings.vcpus or vcpus


async def platform(runtime: Runtime) -> Platform:
    """What a new machine would be made of. The image and Linux are built if they are missing."""
    home, settings, progress = runtime.home, runtime.settings, runtime.progress
    vmm, reason = await choose(home, settings.vmm, progress)
    if settings.vmm == "auto" and not (said := home.folder("cache") / f"announced-{vmm.name}").exists():
        isolation = driver_class(vmm.name).isolation
        runtime.notify(f"Kernels here run on {describe(vmm)}, because {reason}. Each has {isolation}.")
        said.touch()
    image = await asyncio.to_thread(catalog.ensure, home, settings.image, progress)
    kernel = await asyncio.to_thread(linux.ensure, home, progress)
    # The card doesn't depend on the policy, so one template serves all, and a snapshot follows today's.
    card = () if support.find(home).no_tap else ("net",)
    hardware = Hardware(*size(settings, vmm), settings.disk, ("image", "disk", "link", *card))
    return Platform(vmm, hardware, image.id, image.name, kernel.release, wire.VERSION)


def describe(vmm: Vmm) -> str:
    return f"{'QEMU' if vmm.name == 'qemu' else vmm.name.capitalize()} {vmm.version}"


def mismatch(node: Node, cause: str) -> SnapshotMismatch:
    return SnapshotMismatch(
        f"Snapshot {node.id[:8]} can't be loaded, because {cause}",
        f"`zeish snapshots files {node.id[:8]} FOLDER` still gives its files back",
    )


async def loader(runtime: Runtime, node: Node) -> Platform:
    """The snapshot's own platform, with the VMM of this host that loads it."""
    check_host()
    saved, home = node.manifest.platform, runtime.home
    if saved.link > wire.VERSION:
        raise mismatch(node, "a newer zeish-kernel saved it")
    if saved.vmm.name == "qemu":
        if runtime.settings.vmm == "firecracker":
            raise mismatch(node, "QEMU saved it and the `vmm` setting allows only Firecracker")
        here = qemu.find(home)
    else:
        host = support.find(home)
        # Its saved state names the host's files that Firecracker will open.
        if saved.imported and host.no_jail:
            raise mismatch(node, f"an imported Firecracker snapshot needs a jail, and {host.no_jail.cause}")
        if "net" in saved.hardware.devices and host.no_tap:
            raise mismatch(node, f"its network card needs a tap on Firecracker, and {host.no_tap.cause}")
        verdict = await probe(home, runtime.progress)
        if not verdict.vmm:
            raise mismatch(node, f"Firecracker saved it and {verdict.reason}")
        here = verdict.vmm
        if driver_class(here.name).mismatch(saved.vmm, here):
            from zeish_kernel.vmm.firecracker import find_for

            kept = await asyncio.to_thread(find_for, home, saved.vmm)
            here = kept or here
    if cause := driver_class(here.name).mismatch(saved.vmm, here):
        raise mismatch(node, cause)
    return replace(saved, vmm=here)
