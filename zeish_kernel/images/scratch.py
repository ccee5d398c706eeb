"""Working folders for builds. One that a killed build left is removed by the next."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import OwnedFolder, abandoned


@contextmanager
def scratch(home: Home) -> Iterator[Path]:
    sweep(home)
    folder = OwnedFolder(home.folder("images", "scratch"))
    try:
        yield folder.path
    finally:
        _unlock(folder.path)
        folder.remove()


def sweep(home: Home) -> None:
    for folder in abandoned(home.folder("images", "scratch")):
        _unlock(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _unlock(folder: Path) -> None:
    """Images hold read-only folders, which a user who isn't root can't empty."""
    for parent, children, _ in os.walk(folder):
        for child in children:
            if not os.path.islink(path := os.path.join(parent, child)):
                os.chmod(path, 0o700)
