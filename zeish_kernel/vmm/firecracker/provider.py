"""Firecracker on this host. A start that ends up on another driver imports only this and the probe."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from pathlib import Path

from zeish_kernel.base.findings import Finding, as_sentence
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.store.records import Platform, Vmm
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.firecracker.probe import probe
from zeish_kernel.vmm.jail import support
from zeish_kernel.vmm.provider import Provider, Verdict


class FirecrackerProvider(Provider):
    """Finds a Firecracker that really runs a guest here."""

    def driver_class(self) -> type[Driver]:
        from zeish_kernel.vmm.firecracker.driver import Firecracker

        return Firecracker

    async def probe(self, home: Home, progress: Progress, *, fresh: bool = False) -> Verdict:
        return await probe(home, progress, fresh=fresh)

    async def for_snapshot(self, home: Home, progress: Progress, saved: Platform) -> Verdict:
        host = support.find(home)
        # Its saved state names the host's files that Firecracker will open.
        if saved.imported and host.no_jail:
            return Verdict(None, f"an imported Firecracker snapshot needs a jail, and {host.no_jail.cause}")
        if "net" in saved.hardware.devices and host.no_tap:
            return Verdict(None, f"its network card needs a tap on Firecracker, and {host.no_tap.cause}")
        verdict = await probe(home, progress)
        if not verdict.vmm:
            return replace(verdict, reason=f"Firecracker saved it and {verdict.reason}")
        if self.driver_class().mismatch(saved.vmm, verdict.vmm):
            from zeish_kernel.vmm.firecracker.programs import find_for

            if kept := await asyncio.to_thread(find_for, home, saved.vmm):
                return Verdict(kept, f"this host has kept Firecracker {kept.version}")
        return verdict

    def max_memory(self, vmm: Vmm) -> int | None:
        from zeish_kernel.vmm.firecracker import versions

        return versions.max_memory(versions.Version.parse(vmm.version))

    def release(self, folder: Path) -> None:
        from zeish_kernel.vmm.firecracker import fuse_disk

        fuse_disk.release(folder)

    def checks(self) -> list[Finding]:
        from zeish_kernel.vmm.firecracker import fuse_disk

        if lack := fuse_disk.lack():
            return [
                Finding("Disks", False, f"copied for each clone, as {lack.cause}", as_sentence(lack.cure))
            ]
        return [Finding("Disks", True, "shared copy-on-write")]


PROVIDER = FirecrackerProvider()
