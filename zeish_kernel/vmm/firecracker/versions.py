"""What differs between Firecracker's releases. Its API rejects unknown fields, so none is guessed."""

import os
import re
from typing import NamedTuple, Self

from zeish_kernel.base import kvm
from zeish_kernel.errors import HostError, SettingsError
from zeish_kernel.store.records import Hardware, Vmm

MIB = 1 << 20
GIB = 1 << 30
MAX_VCPUS = 32


class Version(NamedTuple):
    """The number of a release, or of a snapshot format."""

    major: int
    minor: int
    patch: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """The first `x.y.z` in `text`. A suffix such as `-dev` is ignored."""
        if not (found := re.search(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", text)):
            raise HostError(f"{text[:80]!r} isn't a Firecracker version", "install an official release")
        return cls(*map(int, found.groups()))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


OLDEST = Version(1, 12, 0)
SOUND = Version(1, 16, 1)
"""Each earlier release has a known fault in its snapshots, which `docs/firecracker.md` lists."""


def refusal(version: Version) -> str | None:
    """Why this release is never used, as a clause."""
    if version < OLDEST:
        return f"Firecracker {version} is older than {OLDEST}, the oldest that is supported"
    if version == (1, 16, 0):
        return "Firecracker 1.16.0 can leave vsock dead after it loads a snapshot"
    return None


def host_refusal(version: Version) -> str | None:
    """Why this release starts no new machine on this host, as a clause. It still loads what it saved earlier."""
    linux = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    # From 6.18 KVM gives guests the CPU's CET, which they turn on in MSR_IA32_XSS.
    if version < (1, 16, 1) and linux >= (6, 18) and kvm.cpu_has("ibt", "user_shstk"):
        return f"Firecracker {version} doesn't save a register that guests use on this host's CPU and Linux"
    return None


def max_memory(version: Version) -> int | None:
    """The most memory whose Diff snapshots this release writes correctly, if there is such a limit."""
    # Above 3 GiB a guest has two memory slots, and older releases misplace the second one's pages.
    return 3 * GIB if version < (1, 14, 2) else None


def check(version: Version, hardware: Hardware) -> None:
    """Raise unless this release can run, save and load such a machine."""
    if reason := refusal(version):
        raise HostError(reason, "upgrade it, or take it off PATH so that zeish downloads its own")
    if (limit := max_memory(version)) and hardware.memory > limit:
        raise SettingsError(
            f"Firecracker {version} corrupts the snapshots of machines with over {limit // GIB} GiB",
            f"set memory to {limit // GIB}G or less, or use Firecracker 1.14.2 or newer",
        )
    if hardware.memory % MIB:
        raise SettingsError(
            f"Firecracker can't give {hardware.memory} bytes of memory", "set memory in whole MiB"
        )
    if not 1 <= hardware.vcpus <= MAX_VCPUS:
        raise SettingsError(
            f"Firecracker can't give {hardware.vcpus} vCPUs", f"set vcpus from 1 to {MAX_VCPUS}"
        )


def dirty_tracking_field(version: Version) -> str:
    """The field of `PUT /snapshot/load` that turns dirty tracking on. A snapshot doesn't remember it."""
    return "track_dirty_pages" if version >= (1, 13, 0) else "enable_diff_snapshots"


def resume_needs_snapshot(version: Version) -> bool:
    """Whether new vsock connections hang for ever after a pause and a resume with no snapshot between."""
    return (1, 16, 0) <= version < (1, 17, 0)


def mismatch(saved: Vmm, here: Vmm) -> str | None:
    """Why `here` can't load what `saved` wrote, as a clause that names both sides."""
    if saved.name != here.name:
        return f"it was saved by {saved.name} {saved.version} and this host runs {here.name} {here.version}"
    if saved.cpu != here.cpu:
        return f"it was saved on the CPU {saved.cpu} and this host has {here.cpu}"
    theirs, ours = Version.parse(saved.format), Version.parse(here.format)
    # The format's number isn't enough: 1.13 and 1.14 both call theirs 8.0.0, though 1.14 added devices to it.
    same_series = Version.parse(saved.version)[:2] == Version.parse(here.version)[:2]
    if not same_series or theirs.major != ours.major or theirs.minor > ours.minor:
        return (
            f"it was saved by Firecracker {saved.version} (format {saved.format}) "
            f"and this host runs Firecracker {here.version} (format {here.format})"
        )
    return None
