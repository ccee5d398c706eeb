"""Files that must outlast a power cut, or that other processes change meanwhile."""

import glob
import os
from pathlib import Path


def matching(folder: Path, pattern: str) -> list[Path]:
    """As `Path.glob`, which in Python 3.11 fails if a folder on its way has just been removed."""
    return [folder / name for name in glob.iglob(pattern, root_dir=folder, include_hidden=True)]


def fsync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def publish(path: Path, content: bytes) -> None:
    """Replace a file, whole or not at all, with one that only its owner can read. Nobody else may be writing it."""
    draft = path.with_name(f".{path.name}.draft")
    draft.touch(0o600)
    draft.write_bytes(content)
    fsync(draft)
    draft.replace(path)
    fsync(path.parent)
