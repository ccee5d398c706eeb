"""Working folders for builds. One that a killed build left is removed by the next."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import OwnedFolder, abandoned
from zeish_kernel.images.folders import unlock


@contextmanager
def scratch(home: Home) -> Iterator[Path]:
    sweep(home)
    folder = OwnedFolder(home.folder("images", "scratch"))
    try:
        yield folder.path
    finally:
        unlock(folder.path)
        folder.remove()


def sweep(home: Home) -> None:
    for folder in abandoned(home.folder("images", "scratch")):
        unlock(folder)
        shutil.rmtree(folder, ignore_errors=True)
