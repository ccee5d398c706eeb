"""The files that a guest offers, as its hostile word has them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from zeish_kernel.errors import GuestError
from zeish_kernel.workspace.plan import Versions


@dataclass
class Parcel:
    """A file that the guest offers."""

    path: str
    """What the guest reads it by."""
    name: str
    mark: list[int]
    to: str = ""
    """Its path from the root, on the host."""
    heard: Versions | None = None
    """Set for a file of the workspace, whose arrival the guest is to record."""
    is_database: bool = False
    """It is SQLite's, and needs no journal."""

    @property
    def size(self) -> int:
        return self.mark[0]

    @property
    def in_place(self) -> bool:
        return self.to == self.name


def parcels_in(reply: dict[str, Any]) -> list[Parcel]:
    rows = reply.get("files")
    parcels = []
    for row in rows if isinstance(rows, list) else [None]:
        match row:
            case [str(path), str(name), [int(size), int(mtime), int(inode)]] if 0 <= size < 1 << 62:
                parcels.append(Parcel(path, name, [size, mtime, inode]))
            case _:
                raise GuestError("The guest's list of files makes no sense", cure="restart the kernel")
    return parcels
