"""Tells a notebook that was renamed from a new one that took its name."""

import ctypes
import os
import re
import struct
import sys
from pathlib import Path

UNTITLED = re.compile(r"Untitled[-\d]*\.ipynb")
"""Jupyter's names for new notebooks. Another file of such a name is never the same notebook."""
_AT_FDCWD = -100
_STATX_INO_AND_BTIME = 0x900


def identity(path: Path) -> str | None:
    """What a rename keeps: the inode's number, and its birth time, since numbers are used again."""
    if sys.platform != "linux":
        try:
            status = path.stat()
        except OSError:
            return None
        return f"{status.st_ino}:{getattr(status, 'st_birthtime', 0)}"
    buffer = ctypes.create_string_buffer(256)
    statx = getattr(ctypes.CDLL(None), "statx", None)
    if not statx or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_INO_AND_BTIME, buffer):
        return None
    if struct.unpack_from("I", buffer)[0] & _STATX_INO_AND_BTIME != _STATX_INO_AND_BTIME:
        return None
    return "{}:{}.{}".format(*struct.unpack_from("Q", buffer, 32), *struct.unpack_from("qI", buffer, 80))
