"""A listing of a host folder, kept current by looking again only where inotify saw a change."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from zeish_kernel.workspace import beneath, rules
from zeish_kernel.workspace.layout import join, within

if sys.platform == "linux":
    from zeish_guest import linux

MOST_ENTRIES = 200_000
# Another computer's writes to these raise no event here.
_REMOTE = (
    "nfs",
    "cifs",
    "smb",
    "9p",
    "fuse",
    "virtiofs",
    "ceph",
    "lustre",
    "gpfs",
    "afs",
    "vboxsf",
    "beegfs",
)


class Entry(NamedTuple):
    source: str
    """Its path from the root, on the host."""
    size: int
    mtime: int
    version: str
    executable: bool = False
    target: str = ""
    """For a link: where it leads, from its own folder."""


class Listing(NamedTuple):
    files: dict[str, Entry]
    folders: list[str]
    stray_links: list[str]
    """The links that are left out, as they lead outside."""


def version_of(status: os.stat_result) -> str:
    return f"{status.st_size:x}.{status.st_mtime_ns:x}.{status.st_ctime_ns & 0xFFFFFFFF:x}"


def _remote_devices() -> set[int]:
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        rows = [line.split()[2] for line in mounts if line.partition(" - ")[2].startswith(_REMOTE)]
    return {os.makedev(*map(int, row.split(":"))) for row in rows}


class Tree:
    """The folder `top` below `root`. Its keys are paths from `top`, and `first` is listed before the rest."""

    def __init__(
        self,
        root: Path,
        top: str,
        excludes: Callable[[str], bool],
        first: str = "",
        outside: Callable[[Path], str | None] = lambda target: None,
    ) -> None:
        """`outside` gives the guest's path for a link's target beyond the root, if the guest may read that."""
        self._root, self._top, self._excludes, self._first = root, top, excludes, first
        self._outside = outside
        self.files: dict[str, Entry] = {}
        self.folders: dict[str, Listing] = {}
        self.stray_links: set[str] = set()
        self.unlisted: list[str] = []
        """The folders that lie past `MOST_ENTRIES`."""
        self._changed: set[str] = set()
        self._identity: object = ...
        self._inotify: linux.Inotify | None = None
        self._blind = sys.platform != "linux"
        self._remote = set() if self._blind else _remote_devices()

    def is_stale(self) -> bool:
        try:
            status = os.stat(self._root / self._top)
            identity = status.st_dev, status.st_ino
        except OSError:
            identity = None
        everything = self._blind or identity != self._identity
        self._identity = identity
        for folder, name, mask in self._inotify.events() if self._inotify else ():
            everything |= bool(mask & linux.OVERFLOW)
            if not rules.is_concealed(name):
                self._changed.add(folder)
            if mask & linux.IS_FOLDER and not mask & linux.MODIFY:  # another folder may now have its name
                self._changed.update(path for path in self.folders if within(path, join(folder, name)))
        if everything:
            self.distrust()
        return bool(self._changed)

    def distrust(self) -> None:
        self._changed.update(self.folders, [""])

    def refresh(self) -> bool:
        """Returns whether anything differs. `files` and `folders` are replaced, so a reader's stay whole."""
        if not self.is_stale():
            return False
        changed, self._changed = self._changed, set()
        files: dict[str, Entry] = {}
        folders: dict[str, Listing] = {}
        queue, self.unlisted = deque([""]), []
        while queue:
            path = queue.popleft()
            if len(files) + len(folders) >= MOST_ENTRIES:
                self.unlisted.append(path)
            elif listing := (path not in changed and self.folders.get(path)) or self._list(path):
                folders[path] = listing
                files.update(listing.files)
                for inner in listing.folders:
                    (queue.appendleft if within(self._first, inner) else queue.append)(inner)
        stray = {link for listing in folders.values() for link in listing.stray_links}
        differs = files != self.files or folders.keys() != self.folders.keys() or stray != self.stray_links
        self.files, self.folders, self.stray_links = files, folders, stray
        return differs

    def _list(self, path: str) -> Listing | None:
        listing = Listing({}, [], [])
        try:
            with beneath.Folder(self._root, join(self._top, path)) as folder:
                if folder.fd is not None:
                    self._watch(folder.fd, path)
                entries = folder.entries()
                if path and not self._top and rules.is_environment(entries):
                    return None
                for name, entry in entries.items():
                    if not rules.is_concealed(name):
                        with contextlib.suppress(OSError):
                            self._add(listing, join(path, name), entry.stat(follow_symlinks=False))
        except OSError:
            return None
        return listing

    def _add(self, listing: Listing, path: str, status: os.stat_result) -> None:
        mode, source = status.st_mode, join(self._top, path)
        if self._excludes(f"{path}/" if stat.S_ISDIR(mode) else path):
            return
        facts = status.st_mtime_ns, version_of(status)
        if beneath.is_link(status):
            if self._top:
                return
            if target := self._target(self._root / path):
                listing.files[path] = Entry(source, 0, *facts, target=target)
            elif not self._excludes(f"{path}/"):
                listing.stray_links.append(path)
        elif stat.S_ISDIR(mode):
            listing.folders.append(path)
        elif stat.S_ISREG(mode):
            listing.files[path] = Entry(source, status.st_size, *facts, bool(mode & stat.S_IXUSR))

    def _target(self, link: Path) -> str | None:
        """It enters as a link, so what it leads to is there only if that may enter by its own name."""
        if (target := Path(os.path.realpath(link))).is_relative_to(self._root):
            return os.path.relpath(target, link.parent).replace(os.sep, "/")
        return self._outside(target)

    def _watch(self, fd: int, path: str) -> None:
        self._blind |= os.fstat(fd).st_dev in self._remote
        if not self._blind:
            try:
                self._inotify = self._inotify or linux.Inotify()
                self._inotify.watch(f"/proc/self/fd/{fd}", path)
            except OSError:  # the user's allowance of watches is spent: leave them to other programs
                self._blind = True
                self.close()

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
            self._inotify = None
