"""Finding what the user's code has written, without walking the tree after each cell."""

from __future__ import annotations

import contextlib
import os
import select
import stat
from collections.abc import Container, Iterator
from itertools import islice

from zeish_guest import linux
from zeish_guest.workspace import sqlite, writers
from zeish_guest.workspace.record import BARE, Record, mark, outlast_tick
from zeish_guest.workspace.writers import Access

_CACHES = {"__pycache__", ".ipynb_checkpoints"}
_FEW = 64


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
        self._opens = linux.Inotify(linux.OPEN)
        """Apart from the changes, which a cell that reads many files would otherwise crowd out."""
        self._opened = False
        self._suspects: set[str] = set()
        self.writers: dict[str, Access] = {}
        """The files that were open for writing at the last `find`."""
        self._polled: dict[str, list[int]] = {}
        """The marks of those that can be mapped. A write through a map raises no event, but changes the time."""
        self.blind = False
        self._reported: set[str] = set()
        self.suspect_all()

    def watch(self, folder: str) -> None:
        try:
            for inotify in (self._inotify, self._opens):
                inotify.watch(f"{self._root}/{folder}", f"{folder}/" if folder else "")
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            self.blind = True

    def close(self) -> None:
        self._inotify.close()
        self._opens.close()

    def suspect_all(self) -> None:
        self.watch("")
        with contextlib.suppress(OSError):
            self._suspects.update(os.listdir(self._root))

    def dismiss(self, path: str) -> None:
        """Leave a file alone until it changes again."""
        self._suspects -= {path, path + sqlite.WAL}

    def differs(self, path: str, status: os.stat_result) -> bool:
        known = self._record.marks.get(path)
        if known and known[2] == status.st_ino and str(status.st_ino) in self._record.placeholders:
            return False
        return known != mark(status)

    def _mark(self, path: str) -> list[int] | None:
        try:
            return mark(os.lstat(f"{self._root}/{path}"))
        except OSError:
            return None

    def _written_silently(self) -> list[str]:
        return [path for path, last in self._polled.items() if self._mark(path) != last]

    def written(self) -> bool:
        """Whether a file has been changed since the last `find`."""
        return self._inotify.has_events() or bool(self._written_silently())

    def _written_or_opened(self) -> bool:
        if not self._opened and self._opens.has_events():
            masks = [mask for *_, mask in islice(self._opens.events(), _FEW)]
            self._opened = len(masks) == _FEW or not all(mask & linux.IS_FOLDER for mask in masks)
        return self._opened or self.written()

    def none(self) -> bool:
        """Whether `find` would have nothing to look at."""
        return not (self.blind or self._suspects or self._written_or_opened())

    def wait_for_event(self, seconds: float) -> None:
        """It waits longer with many files to poll, so that an idle machine stays idle. This alone needs no lock."""
        poller = select.poll()
        for inotify in (self._inotify, self._opens):
            poller.register(inotify, select.POLLIN)
        poller.poll(seconds * 1000 * (1 + len(self._polled) // _FEW))

    def find(self, *, reporting: bool = True) -> tuple[dict[str, list[int]], dict[str, str]]:
        """The marks of the plain files that differ from the record, and what is newly objected to."""
        if self.none():
            return {}, {}
        if self.blind or self._written_or_opened():
            self._read_events()
            self._find_writers()
        files, skipped = {}, {}
        gated = {f"{self._root}/{gate}" for gate in self._record.gates}
        for suspect in self._suspects:
            for full, status, why in walk(f"{self._root}/{suspect}", gated):
                path = full[len(self._root) + 1 :]
                if why:
                    if path not in self._reported and self.differs(path, status):
                        skipped[path] = why
                elif stat.S_ISDIR(status.st_mode):
                    self.watch(path)
                elif self.differs(path, status):
                    files[path] = mark(status)
        self._poll_writers(files)
        logs = self._fold_journals(files)
        self._suspects = {*files, *logs}
        (self._reported if reporting else self._suspects).update(skipped)
        return files, skipped

    def _mappable(self) -> set[str]:
        return {path for path, access in self.writers.items() if access == Access.UPDATING}

    def _find_writers(self) -> None:
        self._opened = False
        self._opens.discard_events()
        self.writers = writers.below(self._record.facts["root"])
        self._suspects.update(self._written_silently())
        new = self._mappable() - self._polled.keys()
        self._suspects.update(path for path in new if path in self._record.marks)

    def _poll_writers(self, files: dict[str, list[int]]) -> None:
        """Each is polled against a mark that has been judged, so that no write falls between the two."""
        polled = {}
        for path in self._mappable():
            if path in files:
                polled[path] = files[path]
            elif path in self._polled and path not in self._suspects:
                polled[path] = self._polled[path]
            elif path in self._record.marks and self._mark(path):
                polled[path] = self._record.marks[path]
        outlast_tick(files[path] for path in files.keys() & polled.keys())
        for path in files.keys() & polled.keys():
            if not path.endswith(sqlite.COMPANIONS):
                # Through a map, only the first write to a page since it was saved changes the file's time.
                with contextlib.suppress(OSError), open(f"{self._root}/{path}", "rb") as file:
                    os.fdatasync(file)
        self._polled = polled

    def _fold_journals(self, files: dict[str, list[int]]) -> list[str]:
        """A journal is no file of its own, but a write-ahead log changes its database. Returns the logs that do."""
        logs = []
        for path in list(files):
            if full := sqlite.database_of(f"{self._root}/{path}"):
                database, found = full[len(self._root) + 1 :], files.pop(path)
                if path.endswith(sqlite.WAL) and found[0] and (now := self._mark(database)):
                    files[database] = now
                    logs.append(path)
        return logs

    def _read_events(self) -> None:
        everything = self.blind
        for folder, name, mask in self._inotify.events():
            path = folder + name
            if mask & linux.OVERFLOW:
                everything = True
            elif mask & (linux.DELETE | linux.MOVED_FROM):
                self.dismiss(path)
            elif name and (mask & (linux.CREATE | linux.MOVED_TO) or not mask & linux.IS_FOLDER):
                self._suspects.add(path)
        if everything:
            self.suspect_all()
