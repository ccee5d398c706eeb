"""Text from outside: the files that a user saves, and the strings that a guest sends."""

import re
from pathlib import Path

from zeish_kernel.base.sizes import format_size

_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def read_text(path: Path, largest: int = 64 << 20) -> str:
    """UTF-8, or what a byte-order mark says, since PowerShell's `>` writes UTF-16. Its lines end in LF.

    Raises OSError, or ValueError with a clause.
    """
    import webencodings

    with path.open("rb") as file:
        if path.stat().st_size > largest or len(content := file.read(largest + 1)) > largest:
            raise ValueError(f"it is over the limit of {format_size(largest)}")
    return str(webencodings.decode(content, "utf-8", "strict")[0]).replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """One line that gives a terminal no orders. What would is spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def host_setting(path: Path) -> str:
    """Another program's configuration, which may be absent, unreadable or in any encoding."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def encodable(text: str) -> str:
    """With `?` for each half of a surrogate pair, which JSON can carry and UTF-8 can't."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class Aside(str):
    """A notice of what JupyterLab shows by itself, as in its status bar. Any other person gets it in grey."""
