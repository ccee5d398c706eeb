"""QEMU's `microvm` on KVM."""

from zeish_kernel.vmm import driver
from zeish_kernel.vmm.qemu.microvm import Microvm


class QemuKvm(Microvm):
    isolation = "its own Linux kernel, in a QEMU microVM behind KVM's hardware boundary"
    uses_kvm = True

    def cpu_options(self) -> list[str]:
        # A guest that runs guests has KVM pin some of its pages, whose writes the host's page tables don't record.
        return ["-accel", "kvm", "-cpu", "host,-vmx,-svm", "-smp", str(self.hardware.vcpus)]

    def linux_options(self) -> str:
        return driver.KVM_LINUX_OPTIONS
