"""Remembers which files have been verified since the host booted, so that each is read through only once.

A stamp is a small file, named for an inode. It holds the checksum that the content had, with the size and the
times of that moment. A new link changes the ctime too, so our own links go through here, and renew the stamp.
A stamp that is missing or can't be written costs only another verification.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from zeish_kernel.base.home import Home

UNREADABLE = (errno.EIO, errno.EBADMSG, errno.EUCLEAN)
"""How a bad sector, or a filesystem's own checksum, shows."""
_LENGTH = 160
"""All are one length, so that renewing one needs no free space."""
_SECOND = 10**9


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _name(stat: os.stat_result) -> str:
    return f"{stat.st_dev}-{stat.st_ino}"


def _text(stat: os.stat_result, checksum: str) -> bytes:
    return f"{checksum} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode().ljust(_LENGTH)


class Stamps:
    """All but `holds` may wait while another process verifies the same file."""

    def __init__(self, home: Home) -> None:
        self._folder = home.path / "stamps" / boot_id()

    def holds(self, path: Path, checksum: str) -> bool:
        """Whether the file is unchanged since it was found to have this checksum. It reads none of it."""
        try:
            stat = path.stat()
            return (self._folder / _name(stat)).read_bytes() == _text(stat, checksum)
        except FileNotFoundError:
            return False

    def verify(self, path: Path, checksum: str, matches: Callable[[Path], bool]) -> bool:
        """Whether the file is there and right. `matches` reads it, unless its stamp holds."""
        if self.holds(path, checksum):
            return True
        with contextlib.suppress(FileNotFoundError), self._locked(path.stat(), create=True) as stamp:
            if self.holds(path, checksum):
                return True
            before = path.stat()
            try:
                if matches(path):
                    _write(stamp, before, checksum)
                    return True
            except OSError as error:
                if error.errno not in UNREADABLE:
                    raise
        return False

    def put(self, path: Path, checksum: str) -> None:
        """Vouch for a file that this process has just made."""
        # Times move in ticks of milliseconds. Without this, a write in the same tick would leave them as they are.
        os.utime(path, ns=(now := time.time_ns(), now - _SECOND))
        with self._locked(stat := path.stat(), create=True) as stamp:
            _write(stamp, stat, checksum)

    def drop(self, path: Path) -> None:
        """Have a file verified again at its next use."""
        with contextlib.suppress(FileNotFoundError):
            (self._folder / _name(path.stat())).unlink()

    @contextmanager
    def renewing(self, path: Path) -> Iterator[None]:
        """Around a change to a file's names or atime."""
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, fd := os.open(path, os.O_PATH | os.O_NOFOLLOW))
            stamp = stack.enter_context(self._locked(os.fstat(fd), create=False))
            before, text = os.fstat(fd), b"" if stamp is None else os.pread(stamp, _LENGTH, 0)
            yield
            after, checksum = os.fstat(fd), text.partition(b" ")[0].decode("latin-1")
            if text == _text(before, checksum) and after.st_mtime_ns == before.st_mtime_ns:
                _write(stamp, after, checksum)

    def link(self, path: Path, link: Path) -> None:
        with self.renewing(path):
            os.link(path, link)

    def unlink_all(self, folder: Path) -> None:
        """Delete what can be deleted of a folder's files, some of which are links to verified ones."""
        with contextlib.suppress(OSError):
            for path in list(folder.iterdir()):
                with contextlib.suppress(OSError), self.renewing(path):
                    path.unlink()

    def prune(self, files: Iterable[Path]) -> None:
        """Delete the stamps of earlier boots, and of all but these files, which are listed after the stamps."""
        for other in self._folder.parent.glob("*"):
            if other != self._folder:
                shutil.rmtree(other, ignore_errors=True)
        unused = {path.name for path in self._folder.glob("*")}
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                unused.discard(_name(file.stat()))
        for name in unused:
            (self._folder / name).unlink(missing_ok=True)

    @contextmanager
    def _locked(self, stat: os.stat_result, *, create: bool) -> Iterator[int | None]:
        fd = None
        with contextlib.suppress(OSError):
            if create:
                self._folder.parent.mkdir(0o700, exist_ok=True)
                self._folder.mkdir(0o700, exist_ok=True)
            fd = os.open(self._folder / _name(stat), os.O_RDWR | os.O_CREAT * create, 0o600)
        try:
            if fd is not None:
                fcntl.flock(fd, fcntl.LOCK_EX)
            yield fd
        finally:
            if fd is not None:
                os.close(fd)


def _write(stamp: int | None, stat: os.stat_result, checksum: str) -> None:
    if stamp is not None:
        with contextlib.suppress(OSError):
            os.pwrite(stamp, _text(stat, checksum), 0)
