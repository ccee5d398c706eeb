"""What differs from the base."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any

from zeish_guest import linux
from zeish_guest.workspace import content, sqlite, writers
from zeish_guest.workspace.record import CTIME, INODE, MODE, MTIME, OWNER, SIZE, WORD, Record, Stamp
from zeish_guest.workspace.tree import CACHES, Tree, is_environment, name_of, parent
from zeish_guest.workspace.writers import Access

UNKNOWN: Stamp = [0, 0, 0, 0, 0, ""]
"""In the base, for an entry that is to count as changed."""


class Changes:
    def __init__(
        self, record: Record, top: str, stand_in: Callable[[int, Stamp], Stamp], is_volume: bool
    ) -> None:
        """`top` is the root on the bare filesystem. `stand_in` gives the stamp of a placeholder."""
        self._record, self._top, self._stand_in, self._is_volume = record, top, stand_in, is_volume
        self.tree = Tree(top, self._describe)
        self.tree.on_folder = self._watch_opens
        self._opens = linux.Inotify(linux.OPEN)
        """Apart from the changes, which a cell that reads many files would otherwise crowd out."""
        self.writers: dict[str, Access] = {}
        self.dirty: set[str] = set()
        self.listed: dict[str, Stamp | None] = {}
        """The changes as the host last heard of them."""
        self.skipped: dict[str, str] = {}
        """What stays in the machine, and why, until the host has heard."""
        self.has_news = False
        self._skipped_ever = set() if is_volume else {".git"}  # where the host's is mounted

    def _watch_opens(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            self._opens.watch(f"{self._top}/{folder}", "")

    def _owner(self, status: os.stat_result) -> list[int]:
        return [status.st_uid, status.st_gid] if self._is_volume else []

    def _describe(self, path: str, status: os.stat_result, log: str) -> Stamp | None:
        mode, full, owner = status.st_mode, f"{self._top}/{path}", self._owner(status)
        if stat.S_ISREG(mode):
            stamp = [mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, log, *owner]
            return self._stand_in(status.st_ino, stamp) if status.st_nlink > 1 else stamp
        if stat.S_ISLNK(mode):
            return [mode, 0, 0, 0, 0, os.readlink(full), *owner]
        if not stat.S_ISDIR(mode):
            why = "special"
        elif self._is_volume:
            return [mode, 0, 0, 0, 0, "", *owner]
        elif name_of(path) in CACHES:
            return None
        elif name_of(path) == ".git":
            why = "git"
        elif path not in self._record.base and (
            is_environment(full) or (parent(path) and is_environment(parent(full)))
        ):
            why = "environment"
        else:
            return [mode, 0, 0, 0, 0, ""]
        if path not in self._skipped_ever:
            self._skipped_ever.add(path)
            self.skipped[path], self.has_news = why, True
        return None

    def stamp(self, path: str, full: str = "") -> Stamp | None:
        """As it is this moment. `full` is where it lies, if a gate has moved."""
        full = full or f"{self._top}/{path}"
        try:
            status, log = os.lstat(full), None
            if status.st_size % sqlite.SMALLEST_PAGE == 0 and sqlite.database_of(full + sqlite.WAL):
                with contextlib.suppress(FileNotFoundError):
                    log = os.lstat(full + sqlite.WAL)
            if stat.S_ISDIR(status.st_mode):
                return [status.st_mode, 0, 0, 0, 0, "", *self._owner(status)]
            return self._describe(path, status, sqlite.log_word(log))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def agreed(self, path: str) -> Stamp | None:
        row = self._record.base.get(path)
        return row[1] if row else None

    def agree(self, path: str, version: str, stamp: Stamp | None) -> None:
        self._record.set("base", path, [version, stamp] if version or stamp else None)
        self.judge(path)

    def judge(self, path: str) -> None:
        if (now := self.tree.entries.get(path)) == self.agreed(path):
            self.dirty.discard(path)
        else:
            self.dirty.add(path)
        self.has_news |= path in self.dirty and self.listed.get(path, UNKNOWN) != now

    def _mapped(self) -> Iterator[tuple[str, Stamp]]:
        """A write through a memory map raises no event, but changes the file's time."""
        stamps = self.tree.entries
        return (
            (p, stamps[p]) for p, access in self.writers.items() if access == Access.UPDATING and p in stamps
        )

    def none(self) -> bool:
        """Whether it is certain that nothing has changed."""
        if self.dirty or self.has_news or self.tree.is_stale() or self._opens.has_events():
            return False
        with contextlib.suppress(OSError):
            return all(
                os.lstat(f"{self._top}/{path}").st_mtime_ns == was[MTIME] for path, was in self._mapped()
            )
        return False

    def look(self, *, for_writers: bool = True) -> None:
        if for_writers and (self.tree.is_stale() or self._opens.has_events()):
            self._opens.discard_events()
            self.writers = writers.below(self._record.facts["root"])
        os.makedirs(self._top, exist_ok=True)
        for path, _ in self._mapped():
            self.tree.suspect(path)
        self.tree.walk_if_blind()
        for path in self.tree.refresh():
            self.judge(path)

    def listing(self) -> list[list[Any]]:
        """Each change: its path, mode, size, mtime and target, where the same file was, and any owner."""
        self.listed = {path: self.tree.entries.get(path) for path in self.dirty}
        was = {stamp[INODE]: path for path in self.dirty if (stamp := self.agreed(path))}
        self.has_news, rows = False, []
        for path, now in self.listed.items():
            mode, size, mtime, _, inode, word = (now or UNKNOWN)[:OWNER]
            if word and stat.S_ISREG(mode):
                size, word = size + int(word.partition("-")[0], 16), ""
            old = was.get(inode, "") if inode else ""
            # A new file may have got a deleted one's inode.
            is_same = old == path or path in self.writers or (self.agreed(old) or UNKNOWN)[MTIME] == mtime
            rows.append([path, mode, size, mtime, word, old if is_same else "", *(now or UNKNOWN)[OWNER:]])
        return rows

    def read(self, path: str, theirs: content.Sums, scratch: str) -> Iterator[tuple[int, bytes]]:
        """A file as it was listed. The last piece ends at its end. No lock is needed, as it may be a placeholder."""
        full, access = os.path.join(self._record.facts["root"], path), self.writers.get(path)
        with open(full, "rb", buffering=0, opener=sqlite.without_waiting) as file:
            if not (listed := self.listed.get(path) or self.stamp(path, full)) or not stat.S_ISREG(
                listed[MODE]
            ):
                raise sqlite.busy()
            content.outlast_tick(listed[CTIME])
            if (
                access == Access.UPDATING
            ):  # only the first write to a page since it was saved changes the time
                os.fdatasync(file)
            with content.settled(full, file, listed[SIZE], scratch) as (source, size):
                last = size, b""
                for piece in content.pieces(source, size, theirs):
                    if piece[0] + len(piece[1]) < size:
                        yield piece
                    else:
                        last = piece
            now = self.stamp(path, full) or UNKNOWN
        # The start of a file that has only grown is good, or a busy log would never come out.
        has_grown = now[SIZE] > listed[SIZE] and access != Access.UPDATING and not sqlite.is_database(full)
        if now[INODE] != listed[INODE] or not (
            has_grown or all(now[i] == listed[i] for i in (SIZE, MTIME, WORD))
        ):
            raise sqlite.busy()
        yield last

    def close(self) -> None:
        self.tree.close()
        self._opens.close()
