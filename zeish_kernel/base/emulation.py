"""How QEMU is told to emulate a CPU, for machines and for image builds alike."""

from zeish_kernel.base import kvm
from zeish_kernel.errors import HostError

# These grow from an old model, as newer ones advertise fast `rep movsb`, which emulation runs bytewise.
X86_64_V2 = "Westmere-v1,+rdrand,+rdtscp"
# Linux turns AVX on only if CPUID reaches level 13, which describes its registers.
# Without xsaveopt, QEMU 7.2 then faults on the control bit that it sets, and the boot hangs.
X86_64_V3 = f"{X86_64_V2},level=13,+xsave,+xsaveopt,+avx,+avx2,+fma,+f16c,+bmi1,+bmi2,+abm,+movbe"
CPUS = (X86_64_V2, X86_64_V3)
"""All that a release has used. A snapshot keeps its own."""
AVX2_FROM = (10, 0)
"""The first QEMU on which AVX2 has passed `tests/vmm/qemu/test_numpy_suite.py`.

7.2 takes a gather's index in ymm4 for none at all, so NumPy sorts wrongly there.
"""


def cpu_for(qemu: tuple[int, ...] = ()) -> str:
    """The best that this version of QEMU is shown to compute as the host does. Without one, it suits all."""
    return X86_64_V3 if qemu >= AVX2_FROM else X86_64_V2


def tsc_khz() -> int:
    """The rate of the host's time-stamp counter, which an emulated guest reads directly."""
    if not (bogomips := kvm.cpu().get("bogomips")):
        raise HostError("/proc/cpuinfo doesn't give this CPU's clock rate, which emulation needs", "use KVM")
    return round(float(bogomips) * 500)


def options(vcpus: int, cpu: str) -> list[str]:
    # With a thread for each CPU, one can go on running code that another has patched. Linux patches its own
    # code by way of a breakpoint, and panics at a stale one: "Fatal exception in interrupt".
    return ["-accel", f"tcg,tb-size=256{',thread=single' * (vcpus > 1)}", "-cpu", cpu, "-smp", str(vcpus)]


def linux_options(qemu: tuple[int, ...] = ()) -> str:
    """For the guest's command line, under this version of QEMU. Without one they suit all."""
    # Left to calibrate its counter under emulation, a guest hangs in one boot of three.
    line = f"tsc_early_khz={tsc_khz()} tsc=reliable"
    # Before 8.0, cmpxchg16b between two interrupts can leave a register's bits in the flags. Linux runs it at
    # each allocation, and panics. Programs still have it: NumPy won't load without.
    return f"{line} clearcpuid=cx16" if qemu < (8, 0) else line
