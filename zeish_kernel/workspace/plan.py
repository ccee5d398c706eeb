"""Decides what to send to a machine, from what is on offer and what the machine has been given."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from zeish_kernel.workspace.host_files import HostFiles
from zeish_kernel.workspace.layout import parent, within
from zeish_kernel.workspace.tree import Entry

AT_ONCE = 400
"""About how many entries a cell waits for. The folders with the rest get gates."""
_FOLDER_COST = 4


class Versions(NamedTuple):
    """Of the user's file at a path and of the output for it, as a machine last heard. Empty for none."""

    own: str = ""
    out: str = ""

    @classmethod
    def parse(cls, text: str) -> Versions:
        own, _, out = text.partition("|")
        return cls(own, out)

    def __str__(self) -> str:
        return f"{self.own}|{self.out}"


@dataclass
class Given:
    """The host's copy of a machine's record."""

    root: str = ""
    born: int = 0
    versions: dict[str, Versions] = field(default_factory=dict)
    gates: set[str] = field(default_factory=set)
    folders: set[str] = field(default_factory=set)
    unsent: set[str] = field(default_factory=set)
    """What had been written, and hadn't come out, when the machine was saved."""

    def gate_over(self, path: str) -> str | None:
        while path and path not in self.gates:
            path = parent(path)
        return path or None


class Delivery(NamedTuple):
    path: str
    entry: Entry
    versions: Versions


def delivery(host_files: HostFiles, given: Given, path: str, *, asked: bool = False) -> Delivery | None:
    """What the machine lacks at a path. With `asked` it is taken to lack whatever is there."""
    own, out, known = host_files.own.files.get(path), host_files.outputs.get(path), given.versions.get(path)
    now = Versions(own.version if own else "", out.version if out else "")
    if not asked and (now == known or (not known and path in host_files.left_out)):
        return None
    had = Versions() if asked or not known else known

    def is_news(entry: Entry, heard: str) -> bool:
        # A result written since this machine's kernel began, and not by it, is from a future that was rewound.
        written = host_files.ledger.find(entry.source, entry.version)
        rewound = written and entry.mtime > given.born and (written.created or known)
        return entry.version != heard and (asked or not rewound)

    output_deleted = bool(had.out and not out)
    sides = (out, had.out), (own, "" if output_deleted else had.own)
    news = [entry for entry, heard in sides if entry and is_news(entry, heard)]
    return Delivery(path, max(news, key=lambda entry: entry.mtime), now) if news else None


def deliveries(host_files: HostFiles, given: Given, paths: Iterable[str]) -> list[Delivery]:
    return [found for path in paths if (found := delivery(host_files, given, path))]


def missing(host_files: HostFiles, given: Given, paths: Iterable[str]) -> list[str]:
    """Those that would be delivered for the first time. For most that is plain without a `delivery`."""
    unheard = (path for path in paths if path not in given.versions and path not in host_files.left_out)
    written = host_files.outputs.keys() | host_files.ledger.rows(host_files.layout.out).keys()
    return [path for path in unheard if path not in written or delivery(host_files, given, path)]


def removals(host_files: HostFiles, given: Given) -> list[str]:
    """The user's files that have gone. Clearing out zeish-out/ takes nothing from a running kernel."""
    gone = given.versions.keys() - host_files.own.files.keys() - host_files.outputs.keys()
    return [path for path in gone if given.versions[path].own and not given.versions[path].out]


def gates(paths: Collection[str], folders: Collection[str], given: Given, start: str) -> set[str]:
    """The folders to leave for later, so that few of these new files and folders are made now.

    Shallow and small folders are made first. A gate can stand only on a folder that the machine lacks,
    and never over `start`, where the kernel works.
    """
    if len(paths) + len(folders) <= AT_ONCE:
        return set()
    cost = Counter(map(parent, paths))
    inside = defaultdict(list)
    for folder in (*folders, *given.folders):
        cost[parent(folder)] += _FOLDER_COST * (folder not in given.folders)
        inside[parent(folder)].append(folder)
    chosen, left, queue = set(), AT_ONCE, deque([""])
    while queue:
        folder = queue.popleft()
        if folder in given.folders or within(start, folder) or cost[folder] <= max(left, _FOLDER_COST):
            left -= cost[folder]
            queue += sorted(inside[folder], key=lambda inner: cost[inner])
        else:
            chosen.add(folder)
    return chosen
