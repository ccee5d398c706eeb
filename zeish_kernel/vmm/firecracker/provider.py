"""Firecracker on this host. A start that ends up on another driver imports only this."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

from zeish_kernel.base import kvm
from zeish_kernel.base.findings import Finding
from zeish_kernel.base.home import Home
from zeish_kernel.base.programs import which
from zeish_kernel.base.progress import Progress
from zeish_kernel.store.records import Platform, Vmm
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.kvm.provider import Finder, KvmProvider
from zeish_kernel.vmm.provider import Verdict


class FirecrackerProvider(KvmProvider):
    name = program = "firecracker"
    card_needs_tap = True

    def driver_class(self) -> type[Driver]:
        from zeish_kernel.vmm.firecracker.driver import Firecracker

        return Firecracker

    def describe(self, home: Home, progress: Progress) -> Vmm:
        from zeish_kernel.vmm.firecracker import programs

        return programs.for_new_machines(Path(which(self.program) or self.program))

    def finders(self, home: Home) -> Sequence[Finder]:
        from zeish_kernel.vmm.firecracker import programs

        return programs.finders(self.downloads(home))

    def downloads(self, home: Home) -> list[Path]:
        return sorted(home.path.glob("firecracker/*/firecracker"), reverse=True)

    async def for_snapshot(self, home: Home, progress: Progress, saved: Platform) -> Verdict:
        verdict = await super().for_snapshot(home, progress, saved)
        if verdict.vmm and not self.driver_class().mismatch(saved.vmm, verdict.vmm):
            return verdict
        # A release that may start no new machine here still loads what it saved.
        if not kvm.obstacle() and not self.missing_tap(saved):
            from zeish_kernel.vmm.firecracker.programs import find_for

            if kept := await asyncio.to_thread(find_for, self.downloads(home), saved.vmm):
                return Verdict(kept, f"this host has kept Firecracker {kept.version}")
        return verdict

    def max_memory(self, vmm: Vmm) -> int | None:
        from zeish_kernel.vmm.firecracker import versions

        return versions.max_memory(versions.Version.parse(vmm.version))

    def release(self, folder: Path) -> None:
        from zeish_kernel.vmm.disks import fuse_disk

        fuse_disk.release(folder)

    async def checks(self, home: Home) -> list[Finding]:
        from zeish_kernel.vmm.disks import serving

        return [await serving.check(home)]


PROVIDER = FirecrackerProvider()
