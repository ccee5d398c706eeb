"""Cloud Hypervisor on this host."""

from __future__ import annotations

import re
from pathlib import Path

from zeish_kernel.base import kvm
from zeish_kernel.base.findings import Finding
from zeish_kernel.base.home import Home
from zeish_kernel.base.programs import first_line, which
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError
from zeish_kernel.store.records import Vmm
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.kvm.provider import KvmProvider

# Earlier releases leave a restored guest's vsock connections half open.
OLDEST = 52


class CloudHypervisorProvider(KvmProvider):
    name = program = "cloud-hypervisor"
    card_needs_tap = True

    def driver_class(self) -> type[Driver]:
        from zeish_kernel.vmm.cloud_hypervisor.driver import CloudHypervisor

        return CloudHypervisor

    def describe(self, home: Home, progress: Progress) -> Vmm:
        cure = f"put Cloud Hypervisor {OLDEST} or later on PATH"
        if not (program := which(self.program)):
            raise HostError(f"`{self.program}` isn't on PATH", cure)
        banner = first_line(Path(program), "--version")
        found = re.search(r" v((\d{1,4})\.\d{1,4})", banner)
        if not found or int(found[2]) < OLDEST:
            raise HostError(f"{program} calls itself {banner[:80]!r}", cure)
        return Vmm(self.name, found[1], found[2], kvm.cpu_name(), str(Path(program).resolve()))

    def release(self, folder: Path) -> None:
        from zeish_kernel.vmm.disks import fuse_disk

        fuse_disk.release(folder)

    async def checks(self, home: Home) -> list[Finding]:
        from zeish_kernel.vmm.disks import serving
        from zeish_kernel.vmm.pages import watch

        return [await serving.check(home), watch.check()]


PROVIDER = CloudHypervisorProvider()
