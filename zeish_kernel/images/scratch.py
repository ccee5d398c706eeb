"""Working folders for builds. One that a killed build left is removed by the next."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zeish_kernel.home import Home
from zeish_kernel.locks import is_held, locked, try_lock


@contextmanager
def scratch(home: Home) -> Iterator[Path]:
    parent = home.folder("images", "scratch")
    with locked(home.folder("images") / "scratch.lock"):
        for old in parent.iterdir():
            if not is_held(old):
                _delete(old)
        folder = Path(tempfile.mkdtemp(dir=parent))
        fd = os.open(folder, os.O_RDONLY)
        try_lock(fd)
    try:
        yield folder
    finally:
        _delete(folder)
        os.close(fd)


def _delete(folder: Path) -> None:
    # Images hold read-only folders, which stop a user who isn't root.
    for parent, children, _ in os.walk(folder):
        for child in children:
            if not os.path.islink(path := os.path.join(parent, child)):
                os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
