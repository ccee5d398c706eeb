"""Which of the host's files are as a guest wrote them. That tells a result from an edit by the user."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from zeish_kernel.base.file_identity import identity
from zeish_kernel.base.home import Home


class Written(NamedTuple):
    version: str
    created: bool
    """The user had no file there."""
    owner: str
    """The output folder of the notebook that wrote it."""
    shared: bool = False
    """It was written under `add`, so the project's other notebooks get it too."""


class Ledger:
    """One for each root, to which all its kernels append a line of JSON for each write. A path's last line counts.

    A line that is lost makes the next kernel take the file for the user's, which loses nothing.
    """

    def __init__(self, home: Home, root: Path, owner: str) -> None:
        self.owner = owner
        self._home = home
        self._path = self._file(root, 2)
        self._lock = threading.Lock()
        self._written: dict[str, Written] = {}
        self._inode = self._offset = self._lines = 0
        self._last_used = self._file(found, 2).with_suffix(".last") if (found := identity(root)) else None
        """Names the ledger that this same folder last had, under whatever path."""
        self._follow_root()
        self.refresh()
        if self._lines > 2 * len(self._written) + 1000:
            with contextlib.suppress(OSError):
                shorter = self._path.with_suffix(f".{os.getpid()}")
                shorter.write_bytes(b"".join(_line(*row) for row in self._written.items()))
                shorter.replace(self._path)
        self._take_in(self._file(root / owner, 1))

    def _file(self, key: Path | str, version: int) -> Path:
        name = sha256(os.fsencode(key)).hexdigest()[:32]
        return self._home.path / "workspaces" / f"{name}.{version}.jsonl"

    def _follow_root(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self._last_used and (name := self._last_used.read_text()) != self._path.name:
                self._append(self._path.with_name(name).read_bytes())

    def _append(self, lines: bytes) -> None:
        self._home.folder("workspaces")
        with self._path.open("ab") as file:
            file.write(lines)
        if self._last_used:
            self._last_used.write_text(self._path.name)
            self._last_used = None

    def _take_in(self, path: Path) -> None:
        """Version 1 had a file for each notebook."""
        rows = {}
        with contextlib.suppress(OSError):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):
                    source, version, created = json.loads(line)
                    rows[source] = Written(version, created, self.owner)
            for source, written in rows.items():
                self.note(source, written)
            path.unlink()

    def is_stale(self) -> bool:
        try:
            status = self._path.stat()
        except OSError:
            return False
        return (status.st_ino, status.st_size) != (self._inode, self._offset)

    def refresh(self) -> bool:
        """Read what has been added. Returns whether anything was."""
        if not self.is_stale():
            return False
        with self._lock, contextlib.suppress(OSError), self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_ino != self._inode or status.st_size < self._offset:
                self._inode, self._offset = status.st_ino, 0
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):  # otherwise it is still being written
                    self._offset += len(line)
                    with contextlib.suppress(ValueError, TypeError):  # empty, or cut short by a crash
                        source, *facts = json.loads(line)
                        self._set(source, Written(*facts) if facts else None)
                        self._lines += 1
        return True

    def _set(self, source: str, written: Written | None) -> None:
        if written:
            self._written[source] = written
        else:
            self._written.pop(source, None)

    def rows(self, owner: str | None = None) -> dict[str, Written]:
        """By source: those of one notebook, or of all."""
        with self._lock:
            return {source: row for source, row in self._written.items() if owner in (None, row.owner)}

    def get(self, source: str) -> Written | None:
        return self._written.get(source)

    def anyones(self, source: str, version: str) -> Written | None:
        written = self.get(source)
        return written if written and written.version == version else None

    def find(self, source: str, version: str) -> Written | None:
        """Only what this notebook wrote."""
        written = self.anyones(source, version)
        return written if written and written.owner == self.owner else None

    def note(self, source: str, written: Written | None) -> None:
        """None forgets the source."""
        with self._lock:
            self._set(source, written)
            with contextlib.suppress(OSError):
                self._append(_line(source, written))


def _line(source: str, written: Written | None) -> bytes:
    return f"\n{json.dumps([source, *(written or ())])}\n".encode()
