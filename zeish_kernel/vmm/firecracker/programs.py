"""Firecracker's binaries: the one on PATH, and those that were downloaded and kept."""

from functools import partial
from pathlib import Path

from zeish_kernel.base import kvm
from zeish_kernel.base.home import Home
from zeish_kernel.base.programs import first_line, which
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError
from zeish_kernel.store.records import Vmm
from zeish_kernel.vmm.firecracker import download, versions
from zeish_kernel.vmm.firecracker.versions import Version
from zeish_kernel.vmm.kvm.provider import Finder

NAME = "firecracker"
_CURE = "upgrade it, or remove it so that zeish downloads its own"


def pinned(home: Home, progress: Progress) -> Vmm:
    """The release that zeish downloads."""
    program = home.folder(NAME, download.PINNED.version) / NAME
    download.install(download.PINNED, program, progress)
    return for_new_machines(program)


def finders(downloads: list[Path]) -> list[Finder]:
    """The one on PATH, the pinned release and earlier downloads. Those with faulty snapshots come last."""

    def find(program: Path, home: Home, progress: Progress) -> Vmm:
        return for_new_machines(program)

    on_path = [Path(found)] if (found := which(NAME)) else []
    earlier = [each for each in downloads if each.parent.name != download.PINNED.version]
    ranked: list[tuple[Version, Finder]] = [(_soundness(each), partial(find, each)) for each in on_path]
    ranked += [(versions.SOUND, pinned), *((_soundness(each), partial(find, each)) for each in earlier)]
    return [finder for _, finder in sorted(ranked, key=lambda pair: pair[0], reverse=True)]


def _soundness(program: Path) -> Version:
    try:
        return min(Version.parse(first_line(program, "--version")), versions.SOUND)
    except HostError:
        return versions.SOUND  # it fails at once, and says why


def find_for(downloads: list[Path], saved: Vmm) -> Vmm | None:
    """A Firecracker on this host that loads what `saved` wrote. It downloads nothing."""
    on_path = [Path(found)] if (found := which(NAME)) else []
    for program in (*on_path, *downloads):
        try:
            if not versions.mismatch(saved, here := describe(program)):
                return here
        except HostError:
            continue
    return None


def for_new_machines(program: Path) -> Vmm:
    vmm = describe(program)
    if reason := versions.host_refusal(Version.parse(vmm.version)):
        raise HostError(f"{reason} ({program})", _CURE)
    return vmm


def describe(program: Path) -> Vmm:
    """Ask a binary what it is. Raises HostError if it doesn't run, or is a release that is refused."""
    version = Version.parse(first_line(program, "--version"))
    if reason := versions.refusal(version):
        raise HostError(f"{reason} ({program})", _CURE)
    saves = Version.parse(first_line(program, "--snapshot-version"))
    return Vmm(NAME, str(version), str(saves), kvm.cpu_name(), str(program.resolve()))
