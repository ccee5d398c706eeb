"""What a guest gets of the project's `.git`: the history and the index, and none of its settings or logins."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from zeish_kernel.base.text import read_text

_SHARED = re.compile(r"packed-refs|shallow|info|info/exclude|(refs|reftable|objects)(/(?!info/).*)?")
_OF_A_WORKTREE = re.compile(r"HEAD|(ORIG|MERGE)_HEAD|index|sharedindex\.\w+")
_FORMAT = {
    "core": "repositoryformatversion|autocrlf|eol|filemode|symlinks",
    "extensions": "objectformat|refstorage",
}
_ASSUME_UNCHANGED, _EXTENDED = 0x80, 0x40


class GitFolder:
    def __init__(self, top: Path, enters: Callable[[Path], bool]) -> None:
        """`top` has the `.git`. Raises if that is a file that names no repository of its own."""
        self._top, self._enters = top, enters
        self._own = self._shared = top / ".git"
        if not self._own.is_dir():
            self._own = self._shared = (
                top / read_text(top / ".git").removeprefix("gitdir:").strip()
            ).resolve()
            if (self._own / "commondir").exists():
                self._shared = (self._own / read_text(self._own / "commondir").strip()).resolve()
            is_worktree = (self._own / "gitdir").exists() and (
                self._own / read_text(self._own / "gitdir").strip()
            )
            is_submodule = any(self._own.is_relative_to(above / ".git") for above in top.parents)
            if not (is_submodule or (is_worktree and is_worktree.resolve() == top / ".git")):
                raise OSError(f"{top}/.git leads to another project's repository")
        self._index = 0, b""

    def folder_with(self, path: str) -> Path | None:
        """Where a path from `.git` starts on the host, if the guest may see it."""
        if _OF_A_WORKTREE.fullmatch(path):
            return self._own
        return self._shared if path in ("", "config") or _SHARED.fullmatch(path) else None

    def content(self, path: str) -> bytes | None:
        """For a file that the guest gets in another form."""
        if path == "config":
            text, lines = (self._shared / "config").read_text(errors="replace"), []
            for section, names in _FORMAT.items():
                lines += [f"[{section}]", *re.findall(rf"^\s*((?:{names})\s*=\s*\w+)\s*$", text, re.M | re.I)]
            # A copy has another inode and ctime, and need not be read for that.
            return "\n".join([*lines, "[core]", "checkstat = minimal", "trustctime = false", ""]).encode()
        if path != "index":
            return None
        if self._index[0] != (changed := (self._own / path).stat().st_ctime_ns):
            self._index = changed, self._marked(bytearray((self._own / path).read_bytes()))
        return self._index[1]

    def _marked(self, index: bytearray) -> bytes:
        """A tracked file that doesn't enter is assumed unchanged, or it would show as deleted."""
        version, at, name = int.from_bytes(index[4:8]), 12, bytearray()
        digest = 32 if re.search(rb"(?i)objectformat\s*=\s*sha256", self.content("config") or b"") else 20
        with contextlib.suppress(IndexError):
            for _ in range(int.from_bytes(index[8:12])):
                flags = at + 40 + digest
                start, dropped = flags + (4 if index[flags] & _EXTENDED else 2), len(name)
                if version == 4:  # a name goes on from the last, less so many bytes
                    dropped = index[start] & 0x7F
                    while index[(start := start + 1) - 1] & 0x80:
                        dropped = (dropped + 1) << 7 | index[start] & 0x7F
                end = index.index(0, start)
                name = name[: len(name) - dropped] + index[start:end]
                if not self._enters(self._top / os.fsdecode(bytes(name))):
                    index[flags] |= _ASSUME_UNCHANGED
                at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8
        return bytes(index)
