"""Opening files below a folder without following any link, however it was planted or timed."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from io import BufferedReader
from pathlib import Path

from zeish_kernel.workspace.layout import parent

_BY_DESCRIPTOR = hasattr(os, "O_DIRECTORY")
"""Windows opens no folder. There each name is checked before it is used, which holds as no guest can make a link."""
_LINK_TAG = 0x20000000
"""Set in the reparse tag of Windows' links and junctions."""


def _flags(*names: str) -> int:
    return sum(getattr(os, name, 0) for name in names)


def is_link(status: os.stat_result) -> bool:
    return stat.S_ISLNK(status.st_mode) or bool(getattr(status, "st_reparse_tag", 0) & _LINK_TAG)


class Folder:
    """An open folder, by its path from `root`. A link or a file on the way raises."""

    def __init__(self, root: Path, path: str, *, create: bool = False) -> None:
        self._path = root
        self.fd = os.open(root, os.O_RDONLY | os.O_DIRECTORY) if _BY_DESCRIPTOR else None
        try:
            for name in path.split("/") if path else ():
                self._enter(name, create)
        except BaseException:
            self.close()
            raise

    def _enter(self, name: str, create: bool) -> None:
        if name == "..":
            raise OSError(errno.EXDEV, "It leads outside")
        if create:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._at(name), dir_fd=self.fd)
        if self.fd is not None:
            inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self.fd)
            os.close(self.fd)
            self.fd = inner
        elif is_link(status := os.lstat(self._at(name))) or not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        self._path /= name

    def _at(self, name: str) -> str:
        return name if self.fd is not None else str(self._path / name)

    def status(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(self._at(name), dir_fd=self.fd, follow_symlinks=False)
        except FileNotFoundError:
            return None

    def entries(self) -> dict[str, os.DirEntry[str]]:
        return {entry.name: entry for entry in os.scandir(str(self._path) if self.fd is None else self.fd)}

    def open(self, name: str, flags: int) -> int:
        if self.fd is None and (status := self.status(name)) and is_link(status):
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        flags |= _flags("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY")
        return os.open(self._at(name), flags, 0o666, dir_fd=self.fd)

    def target(self, name: str) -> str | None:
        """Where a link leads. None for anything else."""
        try:
            return os.readlink(self._at(name), dir_fd=self.fd).replace(os.sep, "/")
        except OSError:
            return None

    def link(self, name: str, target: str) -> None:
        os.symlink(target.replace("/", os.sep), self._at(name), dir_fd=self.fd)

    def move(self, name: str, to: Folder, new_name: str) -> None:
        os.replace(self._at(name), to._at(new_name), src_dir_fd=self.fd, dst_dir_fd=to.fd)

    def remove(self, name: str) -> None:
        os.unlink(self._at(name), dir_fd=self.fd)

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def status(root: Path, path: str) -> os.stat_result | None:
    """None if nothing is there. A link or a file on the way raises."""
    try:
        with Folder(root, parent(path)) as above:
            return above.status(name_of(path))
    except FileNotFoundError:
        return None


def read(root: Path, path: str) -> BufferedReader:
    with Folder(root, parent(path)) as above:
        fd = above.open(name_of(path), os.O_RDONLY)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "It is no plain file")
    return open(fd, "rb")


def move(root: Path, path: str, to: str) -> None:
    """It makes the folders above `to`, and replaces a file that is there."""
    with Folder(root, parent(path)) as old, Folder(root, parent(to), create=True) as new:
        old.move(name_of(path), new, name_of(to))


class Draft:
    """A file that takes its name only once it is whole. Always `close` it."""

    def __init__(self, root: Path, folder: str) -> None:
        self._root = root
        self.folder = Folder(root, folder, create=True)
        self._name = f".zeish-{os.urandom(8).hex()}"
        try:
            fd = self.folder.open(self._name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        except OSError:
            self.folder.close()
            raise
        self.file = open(fd, "wb")  # noqa: SIM115

    def finish(self) -> BufferedReader:
        """Ends the writing, and opens it for reading."""
        self.file.close()
        return open(self.folder.open(self._name, os.O_RDONLY), "rb")

    def move_to(self, folder: str) -> None:
        self.file.close()
        other = Folder(self._root, folder, create=True)
        try:
            self.folder.move(self._name, other, self._name)
            self.folder, other = other, self.folder
        finally:
            other.close()

    def publish(self, name: str) -> os.stat_result:
        if (old := self.folder.status(name)) and stat.S_ISREG(old.st_mode) and _BY_DESCRIPTOR:
            with contextlib.suppress(OSError):  # a filesystem without modes
                os.chmod(self._name, old.st_mode & 0o666, dir_fd=self.folder.fd)
        self.file.close()  # Windows renames no open file
        self.folder.move(self._name, self.folder, name)
        if not (published := self.folder.status(name)):
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        return published

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            self.folder.remove(self._name)
        self.folder.close()
