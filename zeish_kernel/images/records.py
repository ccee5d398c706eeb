"""What the rest of the package knows of an image and of the guest's Linux."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Image:
    """A read-only root filesystem. It holds none of our code: that arrives in the initramfs."""

    name: str
    id: str
    """The sha256 of `root`, in hex. A rebuilt image has a new id, and the old one stays while it is used."""
    root: Path
    """A squashfs file."""
    python: str
    """The guest path of a Python that has ipykernel."""
    env: dict[str, str] = field(default_factory=dict)
    workdir: str = ""
    user: str = ""
    """OCI's `USER`: a name, a uid or `uid:gid`. Empty means root."""


@dataclass(frozen=True)
class Linux:
    """The guest's kernel, and what its initramfs is made from."""

    release: str
    vmlinux: Path
    """The uncompressed ELF."""
    busybox: Path
    """A static busybox."""
    modules: tuple[Path, ...]
    """The uncompressed `.ko` files that a guest loads at boot, in load order."""
    package_root: Path
    """The whole unpacked kernel package, with `boot/` and every module."""
