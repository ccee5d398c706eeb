"""Opening files below a folder without following any link, however it was planted or timed."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from io import BufferedReader
from pathlib import Path

from zeish_guest.workspace.tree import name_of, parent

_BY_DESCRIPTOR = hasattr(os, "O_DIRECTORY")
"""Windows opens no folder. There each name is checked before it is used, which holds as no guest can make a link."""
_LINK_TAG = 0x20000000
"""Set in the reparse tag of Windows' links and junctions."""
_FLAGS = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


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

    def open(self, name: str, flags: int, mode: int = 0o666) -> int:
        if self.fd is None and (status := self.status(name)) and is_link(status):
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        return os.open(self._at(name), flags | _FLAGS, mode, dir_fd=self.fd)

    def make_folder(self, name: str, mode: int) -> None:
        os.mkdir(self._at(name), mode, dir_fd=self.fd)

    def set_mode(self, name: str, mode: int) -> None:
        with contextlib.suppress(OSError):  # a filesystem without modes
            os.chmod(self._at(name), mode, dir_fd=self.fd)

    def set_time(self, name: str, mtime: int) -> None:
        os.utime(self._at(name), ns=(mtime, mtime), dir_fd=self.fd)

    def link(self, name: str, target: str) -> None:
        os.symlink(target.replace("/", os.sep), self._at(name), dir_fd=self.fd)

    def move(self, name: str, to: Folder, new_name: str) -> None:
        os.replace(self._at(name), to._at(new_name), src_dir_fd=self.fd, dst_dir_fd=to.fd)

    def remove(self, name: str, *, is_folder: bool = False) -> None:
        (os.rmdir if is_folder else os.unlink)(self._at(name), dir_fd=self.fd)

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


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
        try:
            old.move(name_of(path), new, name_of(to))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.move(root / path, root / to)


def write(root: Path, path: str, content: bytes) -> None:
    """It makes the folders above."""
    with (
        Folder(root, parent(path), create=True) as folder,
        open(folder.open(name_of(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file,
    ):
        file.write(content)
