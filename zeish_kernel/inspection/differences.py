"""How two inventories differ. Free of I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from zeish_kernel.base.sizes import format_size
from zeish_kernel.inspection.inventory import File, Inventory, Variable

MOST_SHOWN = 100
_DEEPEST = 30
_PYTHON_PACKAGES = re.compile(r".*/(site|dist)-packages/")
Verb = Literal["added", "removed", "changed"]


@dataclass
class Change:
    name: str
    verb: Verb
    detail: str


@dataclass
class Differences:
    variables: list[Change]
    files: list[Change]
    packages: list[Change]
    notes: list[str]
    """What the lists leave out."""


def describe(variable: Variable) -> str:
    shape = variable.shape and not variable.preview.startswith(("'", '"'))
    kind = f"{variable.type} {variable.shape}" if shape else variable.type
    return (
        "None"
        if variable.type == "NoneType"
        else f"{kind} = {variable.preview}"
        if variable.preview
        else kind
    )


def _change(name: str, before: str | None, after: str | None) -> Change:
    if before is None or after is None:
        return Change(name, "added" if before is None else "removed", before or after or "")
    return Change(name, "changed", f"{before} → {after}" if before != after else f"{after}, other contents")


def _variables(old: Inventory, new: Inventory) -> Iterator[Change]:
    for name in sorted(old.variables.keys() | new.variables.keys()):
        before, after = old.variables.get(name), new.variables.get(name)
        if before != after:
            yield _change(name, describe(before) if before else None, describe(after) if after else None)


def _same(before: File, after: File) -> bool:
    if before.removed or after.removed:
        return before.removed == after.removed
    by_content = None not in (before.checksum, after.checksum)
    alike = before.checksum == after.checksum if by_content else before.mtime == after.mtime
    return alike and (before.size, before.mode) == (after.size, after.mode)


def _state(file: File | None, other: File | None) -> str | None:
    """None if there is no such file. One that isn't listed is the image's, if the other side says that it has one."""
    if file:
        return None if file.removed else format_size(file.size)
    return "the image's" if other and (other.removed or other.from_image) else None


def _may_lack(inventory: Inventory, path: str, file: File) -> bool:
    """Whether a file that it doesn't list may be there all the same, or be about to come from the host."""
    folders = (path[: slash.end()] for slash in islice(re.finditer("/", path), _DEEPEST))
    return not inventory.complete or (file.from_host and not inventory.awaited.isdisjoint(folders))


def _is_hosts(path: str, old: Inventory, new: Inventory) -> bool:
    """Whether a file differs by what the host has sent in between, which is no cell's doing."""
    if not (after := new.files.get(path)):
        return path in new.taken and path not in old.taken
    before = old.files.get(path)
    return after.arrived == f"{after.size}.{after.mtime}" and after.arrived != (before and before.arrived)


def _files(old: Inventory, new: Inventory) -> Iterator[Change]:
    for path in sorted(old.files.keys() | new.files.keys()):
        before, after = old.files.get(path), new.files.get(path)
        if before and after:
            same = _same(before, after)
        else:
            same = _may_lack(new, path, before) if before else _may_lack(old, path, new.files[path])
        if not same and not _is_hosts(path, old, new):
            yield _change(path, _state(before, after), _state(after, before))


def _packages(old: Inventory, new: Inventory) -> Iterator[Change]:
    for name in sorted(old.packages.keys() | new.packages.keys()):
        if (before := old.packages.get(name)) != (after := new.packages.get(name)):
            yield _change(name, before, after)


def between(old: Inventory, new: Inventory) -> Differences:
    found = Differences(list(_variables(old, new)), list(_files(old, new)), list(_packages(old, new)), [])
    if found.packages:
        own = [
            file
            for file in found.files
            if not (file.name.startswith("/usr/") or _PYTHON_PACKAGES.match(file.name))
        ]
        if len(own) < len(found.files):
            found.notes.append(f"{len(found.files) - len(own):,} files in packages' folders differ too.")
        found.files = own
    for kind in ("variables", "files", "packages"):
        if len(changes := getattr(found, kind)) > MOST_SHOWN:
            found.notes.append(f"{len(changes) - MOST_SHOWN:,} more {kind} differ.")
            del changes[MOST_SHOWN:]
    unsure = [name for name, one in new.variables.items() if not one.whole and old.variables.get(name) == one]
    if unsure:
        found.notes.append(
            f"These can't be compared in full, and may differ: {', '.join(sorted(unsure)[:20])}."
        )
    if old.more or new.more or not (old.complete and new.complete):
        found.notes.append("Only the first 2,000 variables and 50,000 files were compared.")
    return found
