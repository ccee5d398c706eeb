"""The QEMU driver, for hosts without working KVM."""

from zeish_kernel.vmm.qemu.driver import Qemu, find

__all__ = ["Qemu", "find"]
