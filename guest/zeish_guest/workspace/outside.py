"""Notices writes to the folders that a user may take for the host's: the home, and those above the root."""

from __future__ import annotations

import contextlib

from zeish_guest import linux
from zeish_guest.workspace.tree import ancestors, within


class Outside:
    def __init__(self, root: str, home: str) -> None:
        self._root, self._home = root, home
        self._inotify = linux.Inotify(linux.CREATE | linux.MOVED_TO)
        self.has_news, self.close = self._inotify.has_events, self._inotify.close
        for folder in {"", "/home", "/mnt", "/media", "/srv", *ancestors(root), home} - {
            "/tmp",
            "/var/tmp",
            root,
        }:
            with contextlib.suppress(OSError):
                self._inotify.watch(f"{folder}/", folder)

    def written(self) -> list[str]:
        """A few new paths. One in the home begins with `~`."""
        found = {
            f"{'~' if folder == self._home else folder}/{name}"
            for folder, name, _ in self._inotify.events()
            if name and not name.startswith(".") and not within(self._root, f"{folder}/{name}")
        }
        return sorted(found)[:20]
