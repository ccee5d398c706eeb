"""Finds the host's programs."""

import shutil

from zeish_kernel.errors import HostError


def which(program: str) -> str | None:
    """Its path. An ordinary user's PATH often lacks the `sbin` folders, so those are searched too."""
    return shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")


def require(program: str, package: str, purpose: str = "") -> str:
    """Its path, or an error that names the package to install and, if given, what it is needed for."""
    if path := which(program):
        return path
    raise HostError(
        f"{purpose} needs `{program}`" if purpose else f"This host has no {program}",
        f"install {package} (`zeish doctor` gives the command)",
    )
