"""QEMU on this host's KVM."""

from __future__ import annotations

from zeish_kernel.base import kvm
from zeish_kernel.base.findings import Finding
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.store.records import Vmm
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.kvm.provider import KvmProvider


class QemuKvmProvider(KvmProvider):
    name = "qemu-kvm"
    program = "qemu-system-x86_64"

    def driver_class(self) -> type[Driver]:
        from zeish_kernel.vmm.qemu_kvm.driver import QemuKvm

        return QemuKvm

    def describe(self, home: Home, progress: Progress) -> Vmm:
        from zeish_kernel.vmm.qemu import program

        return program.find(self.name, kvm.cpu_name())

    async def checks(self, home: Home) -> list[Finding]:
        from zeish_kernel.vmm.pages import watch

        return [watch.check()]


PROVIDER = QemuKvmProvider()
