"""Finds a Firecracker to run: the one on PATH, or one that was downloaded and kept."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError
from zeish_kernel.store.records import Vmm
from zeish_kernel.vmm.firecracker import versions
from zeish_kernel.vmm.firecracker.download import PINNED, Release, install
from zeish_kernel.vmm.firecracker.versions import Version

NAME = "firecracker"

# Two hosts with one CPU model may still hide different extensions, and a guest that has seen one goes on
# using it. The other flags are left out because a host kernel's upgrade changes them.
EXTENSIONS = ("avx", "avx2", "avx512f", "amx_tile", "sha_ni", "xsaves", "pku", "la57")


def find(home: Home, progress: Progress, *, download: bool, release: Release = PINNED) -> Vmm:
    """`firecracker` on PATH if it is usable, else the pinned release. This blocks."""
    cause = "Firecracker isn't on PATH"
    if on_path := shutil.which(NAME):
        try:
            return describe(Path(on_path))
        except HostError as error:
            cause = error.cause
    kept = home.path / NAME / release.version / NAME
    if not kept.exists():
        if not download:
            raise HostError(
                f"{cause}, and version {release.version} isn't downloaded",
                f"put the binary from {release.url} on PATH as `firecracker`",
            )
        if on_path:
            progress(cause)
        install(release, home.folder(NAME, release.version) / NAME, progress)
    return describe(kept)


def find_for(home: Home, saved: Vmm) -> Vmm | None:
    """A Firecracker on this host that loads what `saved` wrote. It downloads nothing."""
    return next((here for here in _usable(home) if not versions.mismatch(saved, here)), None)


def describe(program: Path) -> Vmm:
    """Ask a binary what it is. Raises HostError if it doesn't run, or is a release that is refused."""
    version = Version.parse(_ask(program, "--version"))
    if reason := versions.refusal(version):
        raise HostError(f"{reason} ({program})", "upgrade it, or remove it so that zeish downloads its own")
    saves = Version.parse(_ask(program, "--snapshot-version"))
    cpu = cpu_name(Path("/proc/cpuinfo").read_text())
    return Vmm(NAME, str(version), str(saves), cpu, str(program.resolve()))


def cpu_name(cpuinfo: str) -> str:
    """The first CPU of a `/proc/cpuinfo`, in as much detail as decides whether a snapshot runs on it."""
    lines = (line.partition(":") for line in cpuinfo.partition("\n\n")[0].splitlines())
    field = {name.strip(): " ".join(value.split()) for name, _, value in lines}
    flags = field.get("flags", "").split()
    model = f"{field.get('vendor_id')} family {field.get('cpu family')} model {field.get('model')}"
    return (
        f"{field.get('model name')} ({', '.join([model, *(name for name in EXTENSIONS if name in flags)])})"
    )


def _usable(home: Home) -> Iterator[Vmm]:
    on_path = [Path(found)] if (found := shutil.which(NAME)) else []
    for program in (*on_path, *sorted(home.path.glob(f"{NAME}/*/{NAME}"), reverse=True)):
        try:
            yield describe(program)
        except HostError:
            continue


def _ask(program: Path, flag: str) -> str:
    try:
        answer = subprocess.run(
            [program, flag], stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        cause = error.strerror if isinstance(error, OSError) else f"{flag} failed"
        raise HostError(f"{program} doesn't run ({cause})", "replace or remove it") from error
    return answer.stdout.decode(errors="replace").partition("\n")[0]
