"""What lies at a path."""

from __future__ import annotations

import os
import re
import stat
from typing import NamedTuple

from zeish_guest.workspace.content import Patch

DELETED = 0
"""The mode of a held deletion."""
LEAST_CHARGE = 4096
"""What an entry counts as towards a quota, however small it is."""
MOST_ID = (1 << 32) - 2
"""Of a user or a group."""


class Entry(NamedTuple):
    """A file, a folder or a link."""

    mode: int
    """With its kind, and as a machine has it."""
    size: int = 0
    mtime: int = 0
    target: str = ""
    version: str = ""
    """What a machine's base knows it by. It outlasts our own moves of the file."""
    by: str = ""
    """The output folder of the notebook that last wrote it, if one did."""
    made: bool = False
    """A guest made it, and the user hasn't touched it."""
    why: str = ""
    """The reason that it is held."""
    over: str | None = None
    """The version in the project that it was held over, if that is known."""
    source: str = ""
    """Where it lies on the host, from the root."""
    stamp: str = ""
    place: str = ""
    """For one in an output folder: the path that it stands for."""
    owner: tuple[int, int] | None = None
    """Its uid and gid, which only a volume keeps."""

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Change(NamedTuple):
    """What a path is to become. A file's content is the `patch` on top of the `basis`."""

    entry: Entry | None
    patch: Patch | None = None
    basis: Entry | None = None
    same: bool = False
    """It is still the same file, so a program that has it open must see this."""


def without_content(mode: int, target: str = "", owner: tuple[int, int] | None = None) -> Entry:
    """A folder or a link, whose version says all of it."""
    folder = "d{:o}:{}:{}".format(mode, *owner) if owner else f"d{mode:o}"
    return Entry(mode, target=target, version=f"l{target}" if target else folder if mode else "", owner=owner)


def folder_of(version: str) -> Entry | None:
    if not (found := re.fullmatch("d(40[0-7]{3})(?::([0-9]{1,9}):([0-9]{1,9}))?", version)):
        return None
    return without_content(int(found[1], 8), "", (int(found[2]), int(found[3])) if found[2] else None)


def entry_of(version: str, by: str) -> Entry | None:
    """As much as a version says of its entry."""
    if found := re.match(r"([0-9a-f]{1,12})\.([0-9a-f]{1,16})\.", version):
        return Entry(
            stat.S_IFREG | 0o644, int(found[1], 16), min(int(found[2], 16), 1 << 62), by=by, made=True
        )
    folder = folder_of(version)
    return folder and folder._replace(by=by, made=True)


def stamp_of(status: os.stat_result) -> str:
    """What differs once anyone has changed a file, or has put another folder in a folder's place."""
    if stat.S_ISDIR(status.st_mode):
        return f"d{status.st_mode:o}.{status.st_ino:x}"
    return f"{status.st_size:x}.{status.st_mtime_ns:x}.{status.st_ctime_ns & 0xFFFFFFFF:x}.{status.st_ino:x}"


def identity_of(folder: Entry) -> str | None:
    """What a rename keeps. Where no birth is known there is none, as a new folder may get a deleted one's inode."""
    return folder.stamp.partition(".")[2] if ":" in folder.stamp else None


def version_of(entry: Entry | None) -> str:
    return entry.version if entry else ""


def is_same_file(one: str, other: str) -> bool:
    """Of two versions."""
    return one.count(".") > 2 and one.split(".")[3:4] == other.split(".")[3:4]


def grown_from(old: str, entry: Entry) -> int:
    """The size of an earlier and shorter version of the same file, or 0."""
    size = old.partition(".")[0]
    is_size = is_same_file(old, entry.version) and 0 < len(size) < 16 and not size.strip("0123456789abcdef")
    return int(size, 16) if is_size and int(size, 16) < entry.size else 0
