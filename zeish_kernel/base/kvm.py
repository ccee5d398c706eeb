"""This host's KVM and its CPU, as far as can be told without running a guest."""

import os
import sys
from itertools import takewhile

from zeish_kernel.errors import HostError

DEVICE = "/dev/kvm"
CPUINFO = "/proc/cpuinfo"
# Two hosts with one CPU model may still hide different extensions, and a guest that has seen one goes on
# using it. The other flags are left out because a host kernel's upgrade changes them.
_EXTENSIONS = ("avx", "avx2", "avx512f", "amx_tile", "sha_ni", "xsaves", "pku", "la57")


def cpu() -> dict[str, str]:
    """What /proc/cpuinfo says of the first CPU."""
    with open(CPUINFO) as cpuinfo:
        lines = (line.partition(":") for line in takewhile(str.strip, cpuinfo))
        return {name.strip(): " ".join(value.split()) for name, _, value in lines}


def cpu_has(*flags: str) -> bool:
    """Whether it has any of these."""
    return not set(flags).isdisjoint(cpu().get("flags", "").split())


def cpu_name() -> str:
    """In as much detail as decides whether a snapshot runs on it."""
    field = cpu()
    flags = field.get("flags", "").split()
    model = f"{field.get('vendor_id')} family {field.get('cpu family')} model {field.get('model')}"
    return (
        f"{field.get('model name')} ({', '.join([model, *(name for name in _EXTENSIONS if name in flags)])})"
    )


def default_vcpus() -> int:
    return min(max(1, (os.cpu_count() or 1) // 2), 8)


def obstacle() -> HostError | None:
    """What plainly keeps this user from running any guest on KVM. Its cause is a clause."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return HostError("this host isn't Linux on x86-64", "connect to a server on one that is")
    # A /dev/kvm without these is a software one, such as PVM, which can't run a stock kernel.
    if not cpu_has("vmx", "svm"):
        return HostError(
            "this host's CPU shows no virtualization (neither vmx nor svm)",
            "turn on virtualization in its firmware, or nested virtualization in its cloud",
        )
    try:
        os.close(os.open(DEVICE, os.O_RDWR))
    except FileNotFoundError:
        cure = f"load kvm_intel or kvm_amd, or in a container pass the device in with `--device {DEVICE}`"
        return HostError(f"this host has no {DEVICE}", cure)
    except OSError as error:
        cure = "join the `kvm` group (`sudo usermod -aG kvm $USER`), and log in again"
        return HostError(f"this user can't open {DEVICE} ({error.strerror})", cure)
    return None
