"""The files that the host is about to read, each as it was at one moment."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from zeish_guest.workspace import sqlite
from zeish_guest.workspace.record import FOLDER, mark, outlast_tick
from zeish_guest.workspace.writers import Access

PIECE = 256 * 1024
_COPIES = f"{FOLDER}/copies"


def _mark_of(path: str) -> list[int] | None:
    try:
        return mark(os.stat(path))
    except OSError:
        return None


class Offer:
    """Don't hold the replica's lock: a file that this opens may be a placeholder."""

    def __init__(self, root: str, writers: dict[str, Access]) -> None:
        """It replaces the last one."""
        self._root = root
        self._writers = writers
        self._files: dict[str, list[Any]] = {}
        self._databases: set[str] = set()
        self._busy: list[str] = []
        self._copies: dict[str, str] = {}
        self.originals: dict[str, dict[str, list[int] | None]] = {}
        """For a database that goes as a copy: the marks of the files that it was made from."""
        shutil.rmtree(_COPIES, ignore_errors=True)

    def add(self, path: str, name: str, found: list[int]) -> None:
        full = os.path.join(self._root, path)
        self._files[path] = [path, name, found]
        try:
            if found[0] % sqlite.SMALLEST_PAGE or not sqlite.is_database(full):
                return
            if sqlite.is_whole(full) or self._copy(path, full):
                self._databases.add(path)
                return
        except (sqlite.Busy, OSError):
            del self._files[path]
            self._busy.append(path)
            return
        # Together they can still be recovered on the host.
        for suffix in (sqlite.WAL, sqlite.ROLLBACK):
            if journal := _mark_of(full + suffix):
                self._files[path + suffix] = [path + suffix, name + suffix, journal]

    def _copy(self, path: str, full: str) -> bool:
        def marks() -> dict[str, list[int] | None]:
            return {path + suffix: _mark_of(full + suffix) for suffix in ("", sqlite.WAL, sqlite.ROLLBACK)}

        try:
            os.makedirs(_COPIES, exist_ok=True)
            folder = tempfile.mkdtemp(dir=_COPIES)
        except OSError:
            return False
        before = marks()
        outlast_tick(filter(None, before.values()))
        copied = sqlite.copy_whole(full, copy := f"{folder}/database")
        changed = marks() != before
        if changed or not copied:
            shutil.rmtree(folder)
            if changed:
                raise sqlite.Busy
            return False
        self._files[path][2] = mark(os.stat(copy))
        self._copies[path], self.originals[path] = copy, before
        return True

    def listing(self) -> dict[str, Any]:
        """`databases` need no journal, `open` files may be unfinished, and `busy` ones can't go now."""
        unfinished = [
            path
            for path in self._files.keys() - self._databases
            if self._writers.get(path) == Access.UPDATING
        ]
        files, databases = list(self._files.values()), list(self._databases)
        return {"files": files, "databases": databases, "open": unfinished, "busy": self._busy}

    def pieces(self, path: str, size: int, *, exact: bool) -> Iterator[tuple[str, bytes]]:
        """The first `size` bytes of a file. The state of each piece is more, end, failed or changed."""
        copy = self._copies.pop(path, None)
        try:
            fd = os.open(copy or os.path.join(self._root, path), os.O_RDONLY | os.O_NONBLOCK)
            with open(fd, "rb", buffering=0) as file:
                while (piece := file.read(min(size, PIECE)) or b"") and len(piece) < size:
                    size -= len(piece)
                    yield "more", piece
                now = mark(os.fstat(fd))
        except OSError:
            yield "failed", b""
        else:
            yield ("end", piece) if not exact or self._is_as_offered(path, now) else ("changed", b"")
        finally:
            if copy:
                with contextlib.suppress(OSError):
                    os.unlink(copy)

    def _is_as_offered(self, path: str, now: list[int]) -> bool:
        """The start of a file that has only grown is good, or a busy log would never come out."""
        offered = self._files[path][2] if path in self._files else now
        in_order = path not in self._databases and self._writers.get(path) != Access.UPDATING
        return now == offered or (in_order and now[0] > offered[0] and now[2] == offered[2])
