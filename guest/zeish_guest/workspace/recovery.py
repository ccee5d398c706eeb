"""Takes up a tree that another sandboxd has left on the disk: before a boot, or as that of an earlier release."""

from __future__ import annotations

import contextlib
import os
import stat

from zeish_guest import linux
from zeish_guest.workspace import record as records
from zeish_guest.workspace.changes import UNKNOWN
from zeish_guest.workspace.record import INODE, MODE, MTIME, SIZE, WORD
from zeish_guest.workspace.replica import Replica

_DETACH = 2


def take_up(replica: Replica, *, booted: bool) -> None:
    """What hadn't arrived is forgotten, so the host sends it again."""
    record, first = replica.record, {}
    if not record.facts:
        first = records.read(f"{replica.scratch}/journal-1")
        for name, value in first.get("facts", {}).items():
            record.set("facts", name, value)
    if not record.facts:
        return
    top, unfilled = replica.bare + replica.root, set(filter(str.isdigit, os.listdir(replica.scratch)))
    for path in (*record.gates, *first.get("gates", ())):
        with contextlib.suppress(OSError):
            linux.call("umount2", f"{replica.root}/{path}", _DETACH)
        with contextlib.suppress(OSError):
            os.rmdir(f"{top}/{path}")
        record.set("gates", path, None)
        record.set("base", path, None)
    for key, (path, *_) in list(record.placeholders.items()):
        record.set("placeholders", key, None)
        if (row := record.base.get(path)) and row[1] and str(row[1][INODE]) == key:
            record.set("base", path, [row[0], None])
    replica.open_tree()
    changes, replica.booted = replica.changes, booted
    for path, now in list(changes.tree.entries.items()):
        if str(now[INODE]) in unfilled:
            os.unlink(f"{top}/{path}")
        elif version := first.get("versions", {}).get(path):
            # Version 1 knew no deletions and no folders, so only the files that are there keep a base.
            same = first["marks"].get(path) == [now[SIZE], now[MTIME], now[INODE]] and not now[WORD]
            is_clean = stat.S_ISLNK(now[MODE]) or (same and path not in first.get("unsent", ()))
            changes.agree(path, version, now if is_clean else UNKNOWN)
        elif (
            (old := changes.agreed(path))
            and all(old[i] == now[i] for i in (MODE, MTIME, INODE, WORD))
            and now[INODE]
        ):
            changes.agree(
                path, record.base[path][0], now
            )  # a crash may keep a file's time, but not its content
    for key in unfilled:
        os.unlink(f"{replica.scratch}/{key}")
    changes.look()
    record.save()
