"""Finding what the user's code has written, without walking the tree after each cell."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Container, Iterator

from zeish_guest import linux
from zeish_guest.workspace.record import BARE, Record, mark

_CACHES = {"__pycache__", ".ipynb_checkpoints"}


def objection(path: str, status: os.stat_result) -> str | None:
    """Why something stays in the machine. The host decides that again; this only saves the trip."""
    name = os.path.basename(path)
    if name.startswith("."):
        return "hidden"
    if not stat.S_ISDIR(status.st_mode):
        return None if stat.S_ISREG(status.st_mode) else "special"
    marked = any(os.path.exists(f"{path}/{sign}") for sign in ("pyvenv.cfg", "conda-meta"))
    return "environment" if marked or name == "node_modules" else None


def walk(top: str, avoid: Container[str] = ()) -> Iterator[tuple[str, os.stat_result, str | None]]:
    """A path and all below it, each with its objection. A folder comes before it is listed."""
    stack = [top]
    while stack:
        path = stack.pop()
        if os.path.basename(path) in _CACHES or path in avoid:
            continue
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            why = objection(path, status)
            yield path, status, why
            if stat.S_ISDIR(status.st_mode) and not why:
                stack += [f"{path}/{name}" for name in os.listdir(path)]


class Changes:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._root = BARE + record.facts["root"]
        self._inotify = linux.Inotify()
        self._suspects: set[str] = set()
        self._still_open: set[str] = set()
        """Writes through a memory map raise no event."""
        self._blind = False
        self._reported: set[str] = set()
        self.suspect_all()

    def watch(self, folder: str) -> None:
        try:
            self._inotify.watch(f"{self._root}/{folder}", f"{folder}/" if folder else "")
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            self._blind = True

    def suspect_all(self) -> None:
        self.watch("")
        with contextlib.suppress(OSError):
            self._suspects.update(os.listdir(self._root))

    def dismiss(self, path: str) -> None:
        """Leave a file alone until it changes again."""
        self._suspects.discard(path)
        self._still_open.discard(path)

    def differs(self, path: str, status: os.stat_result) -> bool:
        known = self._record.marks.get(path)
        if known and known[2] == status.st_ino and str(status.st_ino) in self._record.placeholders:
            return False
        return known != mark(status)

    def none(self) -> bool:
        """Whether `find` would have nothing to look at."""
        return not (self._blind or self._suspects or self._still_open or self._inotify.has_events())

    def find(self, *, reporting: bool = True) -> tuple[dict[str, list[int]], dict[str, str]]:
        """The marks of the plain files that differ from the record, and what is newly objected to."""
        if self.none():
            return {}, {}
        self._read_events()
        files, skipped = {}, {}
        gated = {f"{self._root}/{gate}" for gate in self._record.gates}
        for suspect in self._suspects | self._still_open:
            for full, status, why in walk(f"{self._root}/{suspect}", gated):
                path = full[len(self._root) + 1 :]
                if why:
                    if path not in self._reported and self.differs(path, status):
                        skipped[path] = why
                elif stat.S_ISDIR(status.st_mode):
                    self.watch(path)
                elif self.differs(path, status):
                    files[path] = mark(status)
        self._suspects = set(files)
        (self._reported if reporting else self._suspects).update(skipped)
        return files, skipped

    def _read_events(self) -> None:
        everything = self._blind
        for folder, name, mask in self._inotify.events():
            path = folder + name
            if mask & linux.OVERFLOW:
                everything = True
                self._still_open.clear()
            elif mask & (linux.DELETE | linux.MOVED_FROM):
                self.dismiss(path)
            elif mask & linux.IS_FOLDER:
                if mask & (linux.CREATE | linux.MOVED_TO):
                    self._suspects.add(path)
            elif name:
                self._suspects.add(path)
                if mask & linux.CLOSE_WRITE:
                    self._still_open.discard(path)
                elif mask & linux.MODIFY:
                    self._still_open.add(path)
        if everything:
            self.suspect_all()
