"""What Dockerfiles' steps have made, as files named by keys. A file's atime says when it was last used."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from zeish_kernel.base.files import fsync
from zeish_kernel.base.home import Home

MOST_BYTES = 10 << 30
IDLE_SECONDS = 7 * 24 * 3600
_FORMAT = 1


def key(*facts: object) -> str:
    return hashlib.sha256(json.dumps([_FORMAT, *facts], sort_keys=True).encode()).hexdigest()


class StepCache:
    """A build holds links in its own folder, so trimming takes nothing from under it."""

    def __init__(self, home: Home, folder: Path, *, reuse: bool) -> None:
        self._files = home.folder("images", "steps")
        self._folder = folder
        self._reuse = reuse
        self._own: set[str] = set()

    def draft(self) -> Path:
        return self._folder / os.urandom(8).hex()

    def find(self, key: str) -> Path | None:
        if not self._reuse and key not in self._own:
            return None
        try:
            os.link(self._files / key, link := self.draft())
        except FileNotFoundError:
            return None
        os.utime(link, ns=(time.time_ns(), link.stat().st_mtime_ns))
        return link

    def keep(self, key: str, draft: Path) -> None:
        fsync(draft)
        os.link(draft, link := self.draft())
        link.replace(self._files / key)
        self._own.add(key)


def trim(home: Home, most_bytes: int = MOST_BYTES) -> None:
    """Delete what has lain idle, and then the least recently used."""
    files = []
    for path in home.folder("images", "steps").iterdir():
        with suppress(FileNotFoundError):
            files.append((path.stat(), path))
    for status, path in sorted(files, key=lambda each: -each[0].st_atime):
        most_bytes -= status.st_size
        if most_bytes < 0 or status.st_atime < time.time() - IDLE_SECONDS:
            path.unlink(missing_ok=True)
