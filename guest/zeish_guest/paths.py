"""What a path that the user gave means: the same as in a shell."""

from __future__ import annotations

import os
from pathlib import PurePosixPath


def resolve(path: str, cwd: str, *, creating: bool = False) -> str:
    """An absolute path with no `.` or `..`. A link is followed only if a `..` comes after it.

    What comes before a `..` must be a folder, or else missing while `creating`.
    """
    parts = PurePosixPath(cwd, path).parts
    cut = len(parts) - parts[::-1].index("..") if ".." in parts else 1
    head = os.path.join("/", *parts[1:cut])
    if not creating:
        os.stat(head)
    return os.path.join(os.path.realpath(head), *parts[cut:])


def make_folders(path: str, owner: tuple[int, int]) -> None:
    if not os.path.isdir(path):
        make_folders(os.path.dirname(path), owner)
        os.makedirs(path, exist_ok=True)
        os.chown(path, *owner)
