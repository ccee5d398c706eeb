"""Finds the host's programs."""

import shutil
import subprocess
from pathlib import Path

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


def first_line(program: Path, flag: str) -> str:
    """What a program prints for a flag such as `--version`."""
    try:
        answer = subprocess.run(
            [program, flag], stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        cause = error.strerror if isinstance(error, OSError) else f"{flag} failed"
        raise HostError(f"{program} doesn't run ({cause})", "replace or remove it") from error
    return answer.stdout.decode(errors="replace").partition("\n")[0]
