"""What the host has given and taken. It lies on the disk, so it rewinds with a restore and outlives a boot."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable
from typing import Any

from zeish_guest import local

BARE = f"{local.RUN}/bare"
"""The root filesystem again, where no gate stands and opening a placeholder doesn't wait."""
FOLDER = "/var/lib/zeish/workspace"
JOURNAL = f"{FOLDER}/journal-1"
_TICK = 10_000_000


def mark(status: os.stat_result) -> list[int]:
    """What differs once a file has been changed."""
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def outlast_tick(marks: Iterable[list[int]]) -> None:
    """Files' times come from a coarse clock. After this, any write to one of these changes its mark."""
    now = time.time_ns()
    if recent := [mtime for _, mtime, _ in marks if now - _TICK < mtime <= now]:
        time.sleep((max(recent) + _TICK - now) / 1e9)


class Record:
    """Tables in memory, and a journal with a line of JSON for each batch of changes to them."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        """`root`, and `born`: the host's time when its kernel began."""
        self.versions: dict[str, str] = {}
        """By path from the root: the host's word for what it had."""
        self.marks: dict[str, list[int]] = {}
        """By path: the file as it was when it last came in or went out."""
        self.placeholders: dict[str, list[Any]] = {}
        """By inode number: the source on the host, the path and the time of last change."""
        self.gates: dict[str, bool] = {}
        self.unsent: dict[str, bool] = {}
        """The files that had changed, and hadn't gone out, when this machine was copied from a snapshot."""
        self._unsaved: dict[str, dict[str, Any]] = {}
        with contextlib.suppress(FileNotFoundError), open(JOURNAL, "rb") as journal:
            for line in journal:
                with contextlib.suppress(ValueError):  # cut short by a crash or a full disk
                    for table, rows in json.loads(line).items():
                        for key, value in rows.items():
                            self.set(table, key, value)
        self._unsaved = {}

    def set(self, table: str, key: str, value: Any) -> None:
        """None removes the key."""
        self._unsaved.setdefault(table, {})[key] = value
        if value is None:
            getattr(self, table).pop(key, None)
        else:
            getattr(self, table)[key] = value

    def save(self) -> None:
        """On a full disk the changes wait for the next call."""
        if self._unsaved:
            with contextlib.suppress(OSError):
                with open(JOURNAL, "a") as journal:
                    journal.write(f"\n{json.dumps(self._unsaved)}")
                self._unsaved = {}
