"""Carries changes out on the host, in the project or in the output folder. It decides nothing."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping

from zeish_guest.workspace import content, sqlite
from zeish_guest.workspace.tree import join, name_of, parent
from zeish_kernel.workspace import beneath, earlier
from zeish_kernel.workspace.beneath import Folder
from zeish_kernel.workspace.entries import DELETED, Change, Entry, stamp_of, version_of
from zeish_kernel.workspace.layout import OURS, split_output
from zeish_kernel.workspace.policy import LITTER
from zeish_kernel.workspace.project import Project, write_marker

_FENCES = {
    ".gitignore": b"# Made by zeish. Empty this file to commit outputs.\n*\n",
    "pyvenv.cfg": b"# Made by zeish. With this here, pytest collects no held code.\n",
}


def _draft() -> str:
    return f"{OURS}-{os.urandom(8).hex()}"


def _host_mode(new: int, old: int) -> int:
    """A guest gives a file no execute bit, and others no right to write, that it didn't have."""
    if stat.S_ISDIR(new):
        return new & 0o755 | new & old & 0o022 | old & 0o3000 | 0o700
    return new & 0o644 | new & old & 0o133 | 0o400


class Landing:
    """Use it once, with the ledger's lock held. Its project shows the result after the next `refresh`."""

    def __init__(self, project: Project, spent: Collection[tuple[str, str]] = ()) -> None:
        """A version that is displaced is kept, unless it is `spent` at its path."""
        self._project, self._spent = project, spent
        self._layout, self._root = project.layout, project.layout.root
        self.failed: dict[str, OSError] = {}
        self.kept: list[str] = []
        self._made: list[Entry] = []
        self._gone: list[str] = []
        self._users: Counter[str] = Counter()
        """By source: how many files are still to be made from it."""
        self._parked: dict[str, str] = {}
        self._open: tuple[str, Folder] | None = None
        self._is_fenced = False

    def carry_out(
        self, changes: Mapping[str, Change], why: Mapping[str, str], doomed: Mapping[str, list[Entry]]
    ) -> None:
        """`doomed` has the held entries that each path loses. All removals come first."""
        own, writes = self._project.own, []
        self._users.update(change.basis.source for change in changes.values() if change.basis)
        try:
            for path in sorted(changes, reverse=True):
                change, source = changes[path], self._source(path, changes[path].entry, why[path])
                is_written = why[path] or (change.entry and change.entry is not own.get(path))
                olds, there = set(doomed.get(path, ())), own.get(source)
                if (
                    there
                    and (is_written or not change.entry)
                    and (there.place or not why[path] or there.is_file)
                ):
                    olds.add(there)
                stays = there if is_written and there in olds and self._takes(there, change) else None
                try:
                    for old in olds:
                        if old is not stays:
                            self._remove(path, old, keep=version_of(change.entry) != old.version)
                    if is_written:
                        writes.append((path, source, stays))
                except OSError as error:
                    self.failed[path] = error
            for path, source, there in reversed(writes):
                try:
                    if parent(path) in self.failed:
                        raise self.failed[parent(path)]
                    self._write(path, source, there, changes[path], why[path])
                except OSError as error:
                    self.failed[path] = error
        finally:
            self._close()
            self._project.ledger.learn(self._made, self._gone)
            for source, parked in self._parked.items():
                if self._users[source] and not os.path.lexists(
                    self._root / source
                ):  # its new place has failed
                    beneath.move(self._root, parked, source)
                else:
                    os.unlink(self._root / parked)

    def _takes(self, there: Entry | None, change: Change) -> bool:
        """Whether what is there can be written over: it is of the same kind, and no other path needs it."""
        new = change.entry
        if not there or not new or new.target or stat.S_IFMT(there.mode) != stat.S_IFMT(new.mode):
            return False
        return self._users[there.source] == (change.basis is there)

    def _source(self, path: str, entry: Entry | None, why: str) -> str:
        if not why:
            return path
        return self._layout.source_of(path) if entry and entry.is_file else self._layout.marker_of(path)

    def _folder(self, path: str) -> Folder:
        if not self._open or self._open[0] != path:
            self._close()
            self._open = path, Folder(self._root, path, create=True)
            self._touch(path)
        return self._open[1]

    def _close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def _touch(self, source: str) -> None:
        tree = self._project.tree
        while source and parent(source) not in tree.inside:
            source = parent(source)
        if source:
            tree.suspect(source)

    def fence(self) -> None:
        """Keep the user's tools out of the output folders. A file of the user's own there stays."""
        for name, text in () if self._is_fenced else _FENCES.items():
            if not os.path.lexists(self._root / parent(self._layout.out) / name):
                beneath.write(self._root, f"{parent(self._layout.out)}/{name}", text)
        self._is_fenced = True

    def _check(self, old: Entry) -> None:
        """Raises if it has been changed since it was listed, which may have raised no event."""
        self._touch(old.source)
        now = beneath.status(self._root, old.source)
        if not now or not f"{old.stamp}.".startswith(f"{stamp_of(now)}."):
            raise sqlite.busy()

    def _displace(self, path: str, old: Entry, *, stays: bool) -> None:
        self._check(old)
        if (path, old.version) not in self._spent and (old.is_file or (old.target and not old.place)):
            self.fence()
            earlier.keep(self._project, path, old, stays=stays)
            self.kept.append(path)
            if stays:  # the copy took time
                self._check(old)
        self._gone.append(old.stamp)

    def _remove(self, path: str, old: Entry, *, keep: bool) -> None:
        """A file that is about to be another's basis is parked, and so stays the same file."""
        full, is_needed = str(self._root / old.source), bool(self._users[old.source])
        journals = sqlite.journals_of(full) if old.is_file and old.size % sqlite.SMALLEST_PAGE == 0 else []
        self._close()
        self._displace(path, old, stays=is_needed) if keep else self._check(old)
        if is_needed:
            beneath.move(self._root, old.source, parked := _draft())
            self._parked[old.source] = parked
        for journal in journals:
            os.unlink(journal)
        if split_output(old.source):
            return earlier.remove(self._project, old.source)
        if old.is_folder:
            for litter in (f"{full}/{name}" for name in LITTER if os.path.lexists(f"{full}/{name}")):
                (shutil.rmtree if os.path.isdir(litter) else os.unlink)(litter)
        with contextlib.suppress(FileNotFoundError), Folder(self._root, parent(path)) as folder:
            folder.remove(name_of(path), is_folder=old.is_folder)

    def _write(self, path: str, source: str, old: Entry | None, change: Change, why: str) -> None:
        entry, own = change.entry or Entry(DELETED), self._project.own.get(path)
        over = self._project.mark_of(path, with_content=entry.is_file) if why else None
        if why:
            self.fence()
        if why and not entry.is_file:
            write_marker(self._layout, entry._replace(place=path, why=why, over=over))
            return self._touch(source)
        folder, name = self._folder(parent(source)), name_of(source)
        if entry.is_file:
            self._write_file(path, source, old, change)
        elif entry.target and change.basis:
            beneath.move(self._root, change.basis.source, source)
        elif entry.target:
            folder.link(name, entry.target)
        elif old:
            folder.set_mode(name, _host_mode(entry.mode, os.lstat(self._root / source).st_mode))
        else:
            folder.make_folder(name, 0o777 if entry.mode & 0o777 == 0o755 else entry.mode & 0o777 | 0o700)
        if status := folder.status(name):
            stamp = self._project.stamp(source, status)
            version = entry.version if entry.is_file and entry.version else stamp
            made = entry.made and (bool(why) or not own or own.made)
            self._made.append(Entry(entry.mode, 0, 0, "", version, entry.by, made, why, over, "", stamp))
        self._project.tree.suspect(source)
        if change.basis:
            self._users[change.basis.source] -= 1

    def _write_file(self, path: str, source: str, old: Entry | None, change: Change) -> None:
        assert change.entry
        folder, name, entry, basis = self._folder(parent(source)), name_of(source), change.entry, change.basis
        was, full = old and folder.status(name), f"{self._root}/{source}"
        # Another name for the same file may lie outside the project.
        if old and was and change.same and was.st_nlink == 1 and was.st_mode & stat.S_IWUSR:
            self._displace(path, old, stays=True)
            if sqlite.is_database(full) and (sqlite.journals_of(full) or content.is_locked(full)):
                with tempfile.TemporaryDirectory(dir=self._project.scratch) as scratch:
                    self._fill(os.open(f"{scratch}/db", os.O_WRONLY | os.O_CREAT), change, basis)
                    sqlite.overwrite(full, f"{scratch}/db")
            else:
                self._fill(folder.open(name, os.O_WRONLY), change, None if basis is old else basis)
        else:
            was = self._replace(path, source, old, change) or was
        if basis and not basis.stamp:  # it is an earlier version, and gets the mode that it had
            folder.set_mode(name, stat.S_IMODE(os.lstat(self._root / basis.source).st_mode))
        elif was or not entry.mode & stat.S_IWUSR:
            folder.set_mode(name, _host_mode(entry.mode, was.st_mode if was else 0))
        folder.set_time(name, entry.mtime)

    def _replace(self, path: str, source: str, old: Entry | None, change: Change) -> os.stat_result | None:
        """Make a new file, or move a parked one there, whose status it returns. A small one needs no draft."""
        assert change.entry
        folder, name, basis, moved = self._folder(parent(source)), name_of(source), change.basis, None
        draft = _draft() if old or basis or change.entry.size > 1 << 20 else name
        parked = self._parked.get(basis.source) if basis and self._users[basis.source] == 1 else None
        if basis and parked and (status := os.lstat(self._root / parked)).st_nlink == 1:
            beneath.move(self._root, self._parked.pop(basis.source), join(parent(source), draft))
            folder.set_mode(draft, 0o600)
            fd, moved, basis = folder.open(draft, os.O_WRONLY), status, None
        else:
            mode = 0o666 if change.entry.mode & 0o666 == 0o644 else change.entry.mode & 0o666 | 0o600
            fd = folder.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            self._fill(fd, change, basis)
            if old:
                journals = sqlite.journals_of(f"{self._root}/{source}")
                self._displace(path, old, stays=False)
                for journal in journals:
                    os.unlink(journal)
            elif draft != name and folder.status(name):
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
            if draft != name:
                folder.move(draft, folder, name)
        except OSError:
            if moved and change.basis:
                self._parked[change.basis.source] = join(parent(source), draft)
            else:
                folder.remove(draft)
            raise
        return moved

    def _fill(self, fd: int, change: Change, basis: Entry | None) -> None:
        try:
            if basis:
                source = self._parked.get(basis.source, basis.source)
                with beneath.read(self._root, source) as file, open(fd, "wb", closefd=False) as to:
                    shutil.copyfileobj(file, to, 1 << 20)
                    to.truncate()
            if change.patch:
                change.patch.write_to(fd)
        finally:
            os.close(fd)
