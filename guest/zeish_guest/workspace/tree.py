"""A listing of a folder and all below it. inotify only says where to look again."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

from zeish_guest.workspace import sqlite

if sys.platform == "linux":
    from zeish_guest import linux

E = TypeVar("E")
CACHES = ("__pycache__", ".ipynb_checkpoints")
_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_MOST_PASSES = 4


def join(folder: str, name: str) -> str:
    """Paths from the root are text with slashes, and the root itself is empty."""
    return f"{folder}/{name}" if folder and name else folder or name


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(f"{folder}/")


def ancestors(path: str) -> Iterator[str]:
    """From the nearest, and without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def renamed(path: str, moves: Mapping[str, str]) -> str:
    """By the nearest of the `moves` at or above it."""
    old = next((one for one in (path, *ancestors(path)) if one in moves), None)
    return path if old is None else moves[old] + path[len(old) :]


def is_environment(folder: str) -> bool:
    return name_of(folder) == "node_modules" or any(os.path.exists(f"{folder}/{s}") for s in _ENVIRONMENT)


class Tree(Generic[E]):
    """A SQLite database is one entry: its journals aren't listed, and a write to its log changes it."""

    def __init__(
        self, root: str, describe: Callable[[str, os.stat_result, str], E | None], most: int = sys.maxsize
    ) -> None:
        """`describe` gets a path, its status and a word for its log. It gives None to leave it out."""
        self.root, self._describe, self._most = root, describe, most
        self.entries: dict[str, E] = {}
        self.inside: dict[str, set[str]] = {}
        """By folder: the paths directly in it."""
        self.unlisted: set[str] = set()
        """The folders with entries past the `most`. The shallowest are listed first."""
        self.on_folder: Callable[[str], object] = lambda path: None
        self.blind = sys.platform != "linux"
        """Nothing tells it of changes, so it must be walked."""
        self._suspects: dict[str, bool] = {}
        self._logs: dict[str, str] = {}
        self._identity: object = None
        self._inotify: linux.Inotify | None = None

    def suspect(self, path: str, *, deep: bool = False) -> None:
        self._suspects[path] = deep or self._suspects.get(path, False)

    def walk_if_blind(self) -> None:
        """At the next `refresh`."""
        if self.blind:
            self._identity = None

    def is_stale(self) -> bool:
        return bool(self.blind or self._suspects or not self._inotify or self._inotify.has_events())

    def refresh(self) -> dict[str, E | None]:
        """Returns the paths that have changed, each with what it was. Raises if the root is gone."""
        status = os.stat(self.root)
        if self._identity != (status.st_dev, status.st_ino):
            self._identity, self._suspects[""] = (status.st_dev, status.st_ino), True
        self._hear()
        before: dict[str, E | None] = {}
        for _ in range(_MOST_PASSES):
            suspects, self._suspects = self._suspects, {}
            queue = deque([("", True)] if suspects.get("") else sorted(suspects.items()))
            while queue:
                path, deep = queue.popleft()
                if not path or (self._look(path, before) and (deep or path not in self.inside)):
                    queue += ((inner, True) for inner in self._list(path))
            if not (suspects and self._hear()):  # or what lay in a folder that has moved would seem deleted
                break
        return before

    def _hear(self) -> bool:
        """Returns whether a folder has moved."""
        has_moved = False
        for folder, name, mask in self._inotify.events() if self._inotify else ():
            if name or mask & linux.OVERFLOW:
                self.suspect(join(folder, name), deep=not name or not mask & (linux.MODIFY | linux.ATTRIB))
            if folder and name in _ENVIRONMENT:
                self.suspect(folder)
            has_moved |= bool(mask & linux.IS_FOLDER and mask & (linux.MOVED_FROM | linux.MOVED_TO))
        return has_moved

    def _look(self, path: str, before: dict[str, E | None]) -> bool:
        """Returns whether it is a folder."""
        if (siblings := self.inside.get(parent(path))) is None:
            return False
        old, entry, status = self.entries.get(path), None, None
        try:
            status = os.lstat(f"{self.root}/{path}")
            if old is None and len(self.entries) >= self._most:
                self.unlisted.add(parent(path))
            elif not (path.endswith(sqlite.JOURNALS) and sqlite.database_of(f"{self.root}/{path}")):
                entry = self._describe(path, status, self._logs.get(path, ""))
        except OSError:
            pass
        if entry is None and path.endswith(sqlite.WAL):
            self._logs[database := path.removesuffix(sqlite.WAL)] = sqlite.log_word(status)
            self._look(database, before)
        is_folder = bool(status and entry is not None and stat.S_ISDIR(status.st_mode))
        if not is_folder and path in self.inside:
            self._forget_inside(path, before)
        if entry != old:
            before.setdefault(path, old)
            if entry is None:
                del self.entries[path]
                siblings.remove(path)
            else:
                self.entries[path] = entry
                siblings.add(path)
        return is_folder

    def _forget_inside(self, folder: str, before: dict[str, E | None]) -> None:
        folders = [folder]
        while folders:
            inner = self.inside.pop(folders.pop(), ())
            for path in inner:
                before.setdefault(path, self.entries.pop(path))
                self._logs.pop(path, None)
            folders += inner

    def _list(self, folder: str) -> set[str]:
        known, full = self.inside.setdefault(folder, set()), f"{self.root}/{folder}"
        self.on_folder(folder)
        try:
            if not self.blind:
                self._inotify = self._inotify or linux.Inotify()
                self._inotify.watch(full, folder)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        except OSError:  # the allowance of watches is spent: leave them to other programs
            self.close()
        with contextlib.suppress(OSError):
            return known.union(join(folder, name) for name in os.listdir(full))
        return set(known)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify, self.blind = None, True
