"""QEMU's `microvm` on KVM."""

from zeish_kernel.base.microvm import KVM_CPU
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.qemu.microvm import Microvm


class QemuKvm(Microvm):
    isolation = "its own Linux kernel, in a QEMU microVM behind KVM's hardware boundary"
    uses_kvm = True

    def cpu_options(self) -> list[str]:
        return ["-accel", "kvm", "-cpu", KVM_CPU, "-smp", str(self.hardware.vcpus)]

    def linux_options(self) -> str:
        return driver.KVM_LINUX_OPTIONS
