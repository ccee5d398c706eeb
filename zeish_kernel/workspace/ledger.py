"""Which of the host's files are as a guest wrote them. That tells a result from an edit by the user."""

from __future__ import annotations

import contextlib
import json
import os
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from zeish_kernel.base.home import Home


class Written(NamedTuple):
    version: str
    created: bool
    """The user had no file there."""


class Ledger:
    """One for each notebook: a line of JSON for each write, of which a path's last counts."""

    def __init__(self, home: Home, out: Path) -> None:
        self._home = home
        self._path = home.path / "workspaces" / f"{sha256(os.fsencode(out)).hexdigest()[:32]}.1.jsonl"
        self.written: dict[str, Written] = {}
        lines = 0
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            for line in file:
                lines += 1
                with contextlib.suppress(ValueError, TypeError):  # cut short by a crash
                    source, version, created = json.loads(line)
                    self.written[source] = Written(version, created)
        if lines > 2 * len(self.written) + 1000:
            with contextlib.suppress(OSError):
                shorter = self._path.with_suffix(f".{os.getpid()}")
                shorter.write_text("".join(map(self._line, self.written)))
                shorter.replace(self._path)

    def _line(self, source: str) -> str:
        return f"\n{json.dumps([source, *self.written[source]])}"

    def find(self, source: str, version: str) -> Written | None:
        written = self.written.get(source)
        return written if written and written.version == version else None

    def note(self, source: str, written: Written) -> None:
        self.written[source] = written
        # Without the line, the next kernel takes the file for the user's, which loses nothing.
        with contextlib.suppress(OSError):
            self._home.folder("workspaces")
            with self._path.open("a") as file:
                file.write(self._line(source))
