"""Opening files below a folder without following any link, however it was planted or timed."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from zeish_kernel.workspace.layout import parent

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC


def open_folder(root: Path, path: str, *, create: bool = False) -> int:
    fd = os.open(root, _FOLDER)
    for name in path.split("/") if path else ():
        try:
            if name == "..":
                raise OSError(errno.EXDEV, "It leads outside")
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
            inner = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=fd)
        finally:
            os.close(fd)
        fd = inner
    return fd


@contextlib.contextmanager
def folder(root: Path, path: str) -> Iterator[int]:
    fd = open_folder(root, path)
    try:
        yield fd
    finally:
        os.close(fd)


def status(root: Path, path: str) -> os.stat_result | None:
    """None if nothing is there. A link or a file on the way raises."""
    try:
        with folder(root, parent(path)) as fd:
            return os.stat(os.path.basename(path), dir_fd=fd, follow_symlinks=False)
    except FileNotFoundError:
        return None


def read(root: Path, path: str) -> BinaryIO:
    with folder(root, parent(path)) as above:
        fd = os.open(os.path.basename(path), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=above)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "It is no plain file")
    return open(fd, "rb")


class Draft:
    """A file that takes its name only once it is whole. Always `close` it."""

    def __init__(self, root: Path, folder: str) -> None:
        self._folder = open_folder(root, folder, create=True)
        self._name = f".zeish-{os.urandom(8).hex()}"
        try:
            fd = os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=self._folder)
        except OSError:
            os.close(self._folder)
            raise
        self.file = open(fd, "wb")  # noqa: SIM115

    def occupant(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(name, dir_fd=self._folder, follow_symlinks=False)
        except FileNotFoundError:
            return None

    def remove(self, name: str) -> None:
        os.unlink(name, dir_fd=self._folder)

    def publish(self, name: str) -> os.stat_result:
        self.file.flush()
        if (old := self.occupant(name)) and stat.S_ISREG(old.st_mode):
            with contextlib.suppress(OSError):  # a filesystem without modes
                os.fchmod(self.file.fileno(), old.st_mode & 0o666)
        os.rename(self._name, name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        return os.fstat(self.file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._name, dir_fd=self._folder)
        os.close(self._folder)
