"""File locks. They die with their process, so a SIGKILL leaves none behind."""

import fcntl
import glob
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def try_lock(fd: int, *, shared: bool = False) -> bool:
    """Lock an open file or folder if that needs no wait. Closing `fd` releases it."""
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path, *, shared: bool = False, waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """Hold the lock file `path`. `waiting` is called first if someone else has it."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not try_lock(fd, shared=shared):
            if waiting:
                waiting()
            fcntl.flock(fd, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def is_held(path: Path) -> bool:
    """Whether a live process holds an exclusive lock on this file or folder."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return not try_lock(fd, shared=True)
    finally:
        os.close(fd)


def holders(paths: list[Path]) -> list[str]:
    """The ids of the processes that have one of these open, as far as this one can see them."""
    wanted = {os.path.realpath(path) for path in paths}
    links = glob.glob("/proc/[0-9]*/fd/*")
    return sorted({link.split("/")[2] for link in links if _target(link) in wanted}, key=int)


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:  # it has been closed since
        return ""


class OwnedFolder:
    """A new folder in `parent` that counts as in use until `remove`, or until this process dies."""

    def __init__(self, parent: Path, suffix: str = "") -> None:
        self.path = parent / (os.urandom(8).hex() + suffix)
        with locked(parent / ".lock", shared=True):
            self.path.mkdir(0o700)
            try:
                self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            except OSError:
                self.path.rmdir()
                raise
            fcntl.flock(self._fd, fcntl.LOCK_EX)

    def remove(self) -> None:
        if self._fd >= 0:
            shutil.rmtree(self.path, ignore_errors=True)
            self.abandon()

    def abandon(self) -> None:
        """Leave the folder as if this process had died."""
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def abandoned(parent: Path) -> Iterator[Path]:
    """Each `OwnedFolder` whose process has died. It is the caller's alone until the next is asked for."""
    with locked(parent / ".lock"):
        folders = [path for path in parent.iterdir() if path.name != ".lock"]
    for path in folders:
        try:
            fd = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            if try_lock(fd) and path.exists():
                yield path
        finally:
            os.close(fd)
