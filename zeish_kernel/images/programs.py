"""The host programs that building an image needs."""

import os
import shutil

from zeish_kernel.errors import HostError


def require(program: str, package: str, purpose: str) -> str:
    found = shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if found is None:
        raise HostError(f"{purpose} needs `{program}`", f"install the {package} package")
    return found


def last_words(output: str | bytes, lines: int = 1) -> str:
    """The end of a program's output, safe to print: it may come from an image's code."""
    text = output.decode(errors="replace") if isinstance(output, bytes) else output
    tail = [line.strip() for line in text.splitlines() if line.strip()][-lines:]
    return "".join(c for c in " | ".join(tail) if c.isprintable())[-1200:] or "no output"
