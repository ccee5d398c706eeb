"""The base: what the host and this machine last agreed on. It lies on the disk, so a snapshot carries it."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from zeish_guest import local

BARE = f"{local.RUN}/bare"
"""The root filesystem again, where no gate stands and opening a placeholder doesn't wait."""
FOLDER = "/var/lib/zeish/workspace"
Stamp = list[Any]
"""What differs once an entry has changed: its mode, size, mtime, ctime and inode, and a link's target or a log.

In a volume, its owner and its group follow.
"""
MODE, SIZE, MTIME, CTIME, INODE, WORD, OWNER = range(7)
_TABLES = ("facts", "base", "placeholders", "gates", "arrived")


def read(journal: str) -> dict[str, dict[str, Any]]:
    """A journal has a line of JSON for each batch of changes to its tables. None removes a key."""
    tables: dict[str, dict[str, Any]] = {}
    with contextlib.suppress(FileNotFoundError), open(journal, "rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # cut short by a crash or a full disk
                for table, rows in json.loads(line).items():
                    tables.setdefault(table, {}).update(rows)
    return {table: {k: v for k, v in rows.items() if v is not None} for table, rows in tables.items()}


class Record:
    def __init__(self, folder: str) -> None:
        self._journal = f"{folder}/journal-2"
        tables = read(self._journal)
        self.facts: dict[str, Any] = tables.get("facts", {})
        """`root`; `born`, the host's time when it got that; and the host's own words for when they last agreed."""
        self.base: dict[str, list[Any]] = tables.get("base", {})
        """By path from the root: the host's version, and the stamp here. Either may stand for no entry."""
        self.placeholders: dict[str, list[Any]] = tables.get("placeholders", {})
        """By inode number: the path, the version and the size of the host's file."""
        self.gates: dict[str, bool] = tables.get("gates", {})
        self.arrived: dict[str, str] = tables.get("arrived", {})
        """For `%diff`: the size and the time of what the host last sent to each path, or `-` for a removal."""
        self._unsaved: dict[str, dict[str, Any]] = {}
        self._rows = 0
        self._unflushed = self.has_new_content = False

    def set(self, table: str, key: str, value: Any) -> None:
        """None removes the key."""
        self._unsaved.setdefault(table, {})[key] = value
        if value is None:
            getattr(self, table).pop(key, None)
        else:
            getattr(self, table)[key] = value

    def save(self) -> None:
        """On a full disk the changes wait for the next call."""
        if not self._unsaved:
            return
        with contextlib.suppress(OSError):
            self._rows += sum(map(len, self._unsaved.values()))
            if self._rows > 6 * len(self.base) + 10_000:
                with open(f"{self._journal}.new", "w") as journal:
                    journal.write(json.dumps({table: getattr(self, table) for table in _TABLES}))
                os.replace(journal.name, self._journal)
                self._rows = 0
            else:
                with open(self._journal, "a") as journal:
                    journal.write(f"\n{json.dumps(self._unsaved)}")
            self._unsaved, self._unflushed = {}, True

    def flush(self) -> None:
        """For a disk that outlives its machine: a base as new as its names, and no holes where a placeholder was."""
        if self.has_new_content:
            self.has_new_content = False
            os.sync()
        if self._unflushed:
            self._unflushed = False
            with contextlib.suppress(OSError), open(self._journal, "rb") as journal:
                os.fdatasync(journal)
