"""The system packages that this host lacks, and the command that installs them."""

import os
import platform
import shutil
from typing import NamedTuple

from zeish_kernel.base.programs import which


class Program(NamedTuple):
    name: str
    needed_for: str
    required: bool
    apt: str
    dnf: str
    pacman: str


QEMU = Program(
    "qemu-system-x86_64",
    "machines where Firecracker doesn't run, and image builds where user namespaces are restricted",
    False,
    "qemu-system-x86",
    "qemu-system-x86-core",
    "qemu-base",
)
PROGRAMS = (
    QEMU,
    Program(
        "qemu-storage-daemon",
        "disks that clones share",
        False,
        "qemu-system-common qemu-utils",
        "qemu-img",
        "qemu-img",
    ),
    Program("fusermount3", "disks that clones share", False, "fuse3", "fuse3", "fuse3"),
    Program("mke2fs", "a machine's disk", True, "e2fsprogs", "e2fsprogs", "e2fsprogs"),
    Program("setpriv", "ending a machine with its kernel", True, "util-linux", "util-linux", "util-linux"),
    Program("sqfstar", "building images", True, "squashfs-tools", "squashfs-tools", "squashfs-tools"),
    Program(
        "bwrap", "the VMM's jail, and fast image builds", False, "bubblewrap", "bubblewrap", "bubblewrap"
    ),
    Program("skopeo", "images from a registry", False, "skopeo", "skopeo", "skopeo"),
    Program("slirp4netns", "the guest's network", False, "slirp4netns", "slirp4netns", "slirp4netns"),
    Program("ip", "the guest's network", False, "iproute2", "iproute", "iproute2"),
    Program("nft", "the guest's network", False, "nftables", "nftables", "nftables"),
)
DEBOOTSTRAP = Program(
    "debootstrap", "its default Debian mirror, as this host names none", False, *["debootstrap"] * 3
)
_INSTALLERS = {
    "dnf": ("dnf", "dnf install -y"),
    "pacman": ("pacman", "pacman -S --needed --noconfirm"),
    "apt": ("apt-get", "apt-get update && apt-get install -y --no-install-recommends"),
}
_FAMILIES = {"debian": "apt", "ubuntu": "apt", "fedora": "dnf", "arch": "pacman"}


def _system_names() -> list[str]:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return []
    return [release["ID"], *release.get("ID_LIKE", "").split()]


def missing() -> list[Program]:
    return [program for program in PROGRAMS if not which(program.name)]


def command(programs: list[Program]) -> str | None:
    """A shell command that installs them, if this host's package manager is known."""
    # Each of these systems can install the others' package managers too.
    own = [_FAMILIES[name] for name in _system_names() if name in _FAMILIES]
    for column in (*own, *_INSTALLERS):
        manager, install = _INSTALLERS[column]
        if shutil.which(manager):
            packages = " ".join(dict.fromkeys(getattr(program, column) for program in programs))
            sudo = "" if os.geteuid() == 0 else "sudo "
            return " && ".join(sudo + step for step in f"{install} {packages}".split(" && "))
    return None


def cure(programs: list[Program]) -> str:
    line = command(programs)
    return f"run `{line}`" if line else f"install {', '.join(program.name for program in programs)}"
