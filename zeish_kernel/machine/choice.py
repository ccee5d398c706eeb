"""Which VMM to use, how large a machine to make, and what can load a snapshot."""

from __future__ import annotations

import asyncio
import os
import sys
from dataclasses import replace

from zeish_guest import wire
from zeish_kernel.base import drivers, kvm
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.base.sizes import host_memory
from zeish_kernel.base.tasks import log
from zeish_kernel.base.text import Aside
from zeish_kernel.errors import HostError, SnapshotMismatch
from zeish_kernel.images import catalog, linux
from zeish_kernel.images.records import Image
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings
from zeish_kernel.store.records import Hardware, Node, Platform, Vmm
from zeish_kernel.vmm import registry
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.jail import support
from zeish_kernel.vmm.registry import Choice

GIB = 1 << 30
EMULATED = "Emulated: slow, and no security boundary."


def check_host() -> None:
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        raise HostError(
            "Machines run only on Linux on x86-64",
            "run `zeish serve` on such a host, and set ZEISH_API_URL and ZEISH_API_KEY here",
        )


def driver_class(name: str) -> type[Driver]:
    return registry.provider(name).driver_class()


async def choose(home: Home, wanted: str, progress: Progress) -> Choice:
    check_host()
    return await registry.choose(home, wanted, progress)


def size(settings: Settings, vmm: Vmm) -> tuple[int, int]:
    """Memory and CPUs. `auto` is half the host, rounded down to a power of two so that it stays the same."""
    memory = min(max(1 << (host_memory() // 2).bit_length() - 1, GIB), 64 * GIB)
    memory = min(memory, registry.provider(vmm.name).max_memory(vmm) or memory)
    vcpus = 1 if drivers.is_emulated(vmm.name) else kvm.default_vcpus()
    return settings.memory or memory, settings.vcpus or vcpus


def find_image(home: Home, name: str, progress: Progress) -> Image:
    if not catalog.is_unbuilt(home, name):
        return catalog.find(home, name)
    from zeish_kernel.images.build import builder  # too heavy for every start

    return builder.ensure(home, name, progress)


async def platform(runtime: Runtime) -> Platform:
    """What a new machine would be made of. The image and Linux are built if they are missing."""
    home, settings, progress = runtime.home, runtime.settings, runtime.progress
    vmm, reason = await choose(home, settings.vmm, progress)
    said = home.folder("cache") / f"announced-{vmm.name}"
    if settings.vmm == "auto" and not drivers.is_emulated(vmm.name) and not said.exists():
        isolation = driver_class(vmm.name).isolation
        runtime.notify(f"Kernels here run on {describe(vmm)}, because {reason}. Each has {isolation}.")
        said.touch()
    image = await asyncio.to_thread(find_image, home, runtime.image(), progress)
    kernel = await asyncio.to_thread(linux.ensure, home, progress)
    hardware = Hardware(*size(settings, vmm), settings.disk, support.find().devices)
    return Platform(vmm, hardware, image.id, image.name, kernel.release, wire.VERSION)


def describe(vmm: Vmm) -> str:
    return f"{drivers.title(vmm.name)} {vmm.version}"


def announce_emulation(runtime: Runtime, vmm: Vmm) -> None:
    """The log gets this host's cure. The notebook gets a few words, unless emulation was asked for."""
    if not drivers.is_emulated(vmm.name):
        return
    asked = runtime.settings.vmm == vmm.name
    if obstacle := kvm.obstacle():
        why = f"as {obstacle.summary}"
    elif asked:
        why = 'as the `vmm` setting asks: set it to "auto"'
    elif refusal := registry.last_refusal(runtime.home):
        why = f"as {refusal.reason}: {refusal.cure}"
    else:
        why = "as its snapshot was made so: `%vm reset` gives a machine on KVM"
    log.warning("This kernel is emulated, which is slow and no security boundary, %s.", why)
    if not asked:
        runtime.notify(Aside(f"{EMULATED} Run zeish doctor for the cure."))


def mismatch(node: Node, cause: str, cure: str = "") -> SnapshotMismatch:
    files = f"`zeish snapshots files {node.id[:8]} FOLDER` still gives its files back"
    return SnapshotMismatch(
        f"Snapshot {node.id[:8]} can't be loaded, because {cause}",
        f"{cure[0].lower()}{cure[1:].removesuffix('.')}. As it is, {files}" if cure else files,
        reason=cause,
    )


async def loader(runtime: Runtime, node: Node) -> Platform:
    """The snapshot's own platform, with the VMM of this host that loads it."""
    check_host()
    saved = node.manifest.platform
    if saved.link > wire.VERSION:
        raise mismatch(node, "a newer zeish-kernel saved it")
    verdict = await registry.for_snapshot(runtime.home, runtime.settings.vmm, runtime.progress, saved)
    if not verdict.vmm:
        raise mismatch(node, verdict.reason, verdict.cure)
    return replace(saved, vmm=verdict.vmm)
