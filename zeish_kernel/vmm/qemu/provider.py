"""QEMU's emulation on this host. It is the last resort, and needs only its program."""

from pathlib import Path

from zeish_kernel.base.findings import Finding
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.vmm.provider import Provider, Verdict
from zeish_kernel.vmm.qemu.driver import Qemu, find


class QemuProvider(Provider):
    """Finds the host's QEMU, or raises an error that says how to get one."""

    def driver_class(self) -> type[Qemu]:
        return Qemu

    async def probe(self, home: Home, progress: Progress, *, fresh: bool = False) -> Verdict:
        return Verdict(find(home), "emulation needs no KVM")

    def checks(self) -> list[Finding]:
        yama = Path("/proc/sys/kernel/yama/ptrace_scope")
        allowed = not yama.exists() or int(yama.read_text()) <= 1
        detail = f"a kernel {'may' if allowed else 'may not'} read its QEMU's changed pages"
        return [Finding("Snapshots", allowed, detail, "Run `sudo sysctl kernel.yama.ptrace_scope=1`.")]


PROVIDER = QemuProvider()
