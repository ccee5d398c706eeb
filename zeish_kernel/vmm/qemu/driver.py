"""QEMU's `microvm` under software emulation, for hosts without working KVM."""

from zeish_kernel.base import emulation
from zeish_kernel.store.records import Vmm
from zeish_kernel.vmm.qemu.microvm import Microvm
from zeish_kernel.vmm.qemu.program import numbers


def cpu_name(model: str) -> str:
    return f"{model} at {emulation.tsc_khz() // 1000} MHz"


def cpu_model(vmm: Vmm) -> str:
    return vmm.cpu.partition(" at ")[0]


class Qemu(Microvm):
    isolation = "its own Linux kernel, under emulation, which QEMU does not treat as a security boundary"

    @classmethod
    def same_cpu(cls, saved: Vmm, here: Vmm) -> bool:
        theirs, ours = (sum(numbers(vmm.cpu.partition(" at ")[2])) for vmm in (saved, here))
        # The guest keeps time by the counter's rate at its boot.
        return cpu_model(saved) == cpu_model(here) and abs(theirs / ours - 1) <= 0.01

    @classmethod
    def miscomputes(cls, vmm: Vmm) -> bool:
        return cpu_model(vmm) == emulation.X86_64_V3 and numbers(vmm.version) < emulation.AVX2_FROM

    def cpu_options(self) -> list[str]:
        return emulation.options(self.hardware.vcpus, cpu_model(self.vmm))

    def linux_options(self) -> str:
        return emulation.linux_options(numbers(self.vmm.version))
