"""Compares what the host and a machine have each changed since their base. It has no I/O."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from zeish_guest.workspace.tree import ancestors
from zeish_kernel.workspace.entries import Entry, folder_of, version_of


@dataclass
class Outcome:
    """For each of the machine's changes. Wherever the host then differs from the base, the host's goes in."""

    out: dict[str, Entry | None] = field(default_factory=dict)
    overruled: set[str] = field(default_factory=set)
    """Nothing is lost if the host's takes its place."""
    conflicts: dict[str, str] = field(default_factory=dict)
    """Its entry goes out under another name. The value is the path to rename: itself, or a folder above it."""


def reconcile(
    base: Mapping[str, str],
    host: Mapping[str, Entry],
    suspects: Collection[str],
    guest: Mapping[str, Entry | None],
) -> Outcome:
    """`host` is the whole tree, which differs from the base at most at the `suspects`. `guest` is only the changes.

    A change beats a deletion, and whatever is made in a folder changes that folder too.
    """

    def differs(path: str) -> bool:
        return version_of(host.get(path)) != base.get(path, "")

    needed = {folder for path in suspects if path in host and differs(path) for folder in ancestors(path)}
    outcome = Outcome()
    for path, entry in sorted(guest.items()):
        theirs = host.get(path)
        lost = (
            [a for a in ancestors(path) if not (a in host and host[a].is_folder) and differs(a)]
            if entry
            else []
        )
        if taken := next((folder for folder in lost if folder in host), None):
            outcome.conflicts[path] = taken
        elif not (differs(path) or (path in needed and not (entry and entry.is_folder))) or (
            entry and not theirs
        ):
            outcome.out[path] = entry
            for folder in lost:
                outcome.out.setdefault(folder, folder_of(base.get(folder, "")) or folder_of("d40755"))
        elif (
            not entry
            or not theirs
            or entry.version == theirs.version
            or (entry.is_folder and theirs.is_folder)
        ):
            outcome.overruled.add(path)
        else:
            outcome.conflicts[path] = path
    return outcome
