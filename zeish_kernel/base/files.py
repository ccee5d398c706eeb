"""Makes files outlast a power cut."""

import os
from pathlib import Path


def fsync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
