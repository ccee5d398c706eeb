"""QEMU's emulation on this host. It is the last resort, and needs only its program."""

from dataclasses import replace

from zeish_kernel.base import emulation
from zeish_kernel.base.findings import Finding
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.store.records import Platform
from zeish_kernel.vmm.pages import watch
from zeish_kernel.vmm.provider import Provider, Verdict
from zeish_kernel.vmm.qemu import program
from zeish_kernel.vmm.qemu.driver import Qemu, cpu_model, cpu_name


class QemuProvider(Provider):
    """Finds the host's QEMU, or raises an error that says how to get one."""

    def driver_class(self) -> type[Qemu]:
        return Qemu

    async def probe(self, home: Home, progress: Progress, *, fresh: bool = False) -> Verdict:
        return _emulating(None)

    async def for_snapshot(self, home: Home, progress: Progress, saved: Platform) -> Verdict:
        return _emulating(cpu_model(saved.vmm))

    async def checks(self, home: Home) -> list[Finding]:
        return [watch.check()]


def _emulating(saved: str | None) -> Verdict:
    vmm = program.find("qemu", "")
    # It goes into a command line, and an archive's is a stranger's word.
    model = saved if saved in emulation.CPUS else emulation.cpu_for(program.numbers(vmm.version))
    return Verdict(replace(vmm, cpu=cpu_name(model)), "emulation needs no KVM")


PROVIDER = QemuProvider()
