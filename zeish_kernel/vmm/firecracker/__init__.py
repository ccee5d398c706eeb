"""The Firecracker driver, for hosts with working KVM."""

from zeish_kernel.vmm.firecracker.driver import Firecracker
from zeish_kernel.vmm.firecracker.fuse_disk import release
from zeish_kernel.vmm.firecracker.programs import find, find_for

__all__ = ["Firecracker", "find", "find_for", "release"]
