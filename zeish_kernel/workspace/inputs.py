"""Which of a project's files a cell's result rests on, and whether those are still the same. Free of I/O.

A guest gives only the paths as programs spelt them, from folders that aren't known. So a name stands for every entry
that has it.
"""

from __future__ import annotations

import copy
import math
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from zeish_guest.workspace.tree import name_of, parent

_MODULES = (".py", ".pyc", ".so", ".dist-info", ".egg-info", ".egg")
_BLIND, _EXISTENCE, _CONTENT = "blind", "existence", "content"


class Listing:
    """Versions by path."""

    def __init__(self, root: str, versions: Mapping[str, str]) -> None:
        """`root` is the guest's path."""
        self.root = root
        self.versions: dict[str, str] = {}
        self.links: set[str] = set()
        self.named: defaultdict[str, set[str]] = defaultdict(set, {name_of(root): {""}})
        self.inside: defaultdict[str, set[str]] = defaultdict(set)
        self.update(versions)

    def __getitem__(self, path: str) -> str:
        return self.versions.get(path, "")

    def update(self, versions: Mapping[str, str]) -> None:
        for path, version in versions.items():
            for group in (self.named[name_of(path)], self.inside[parent(path)]):
                (group.add if version else group.discard)(path)
            (self.links.add if version.startswith("l") else self.links.discard)(path)
            self.versions[path] = version
            if not version:
                del self.versions[path]

    def digest(self, but_for: str) -> str:
        rows = sorted(row for row in self.versions.items() if row[0] != but_for)
        return sha256(ascii(rows).encode()).hexdigest()


@dataclass
class Inputs:
    """One step's. Every version is as it was when the step began, apart from those that it `wrote`."""

    names: list[str] = field(default_factory=list)
    opened: list[str] = field(default_factory=list)
    """A folder with such a name has been listed."""
    searched: list[str] = field(default_factory=list)
    """`import` has listed a folder with such a name."""
    seen: dict[str, str] = field(default_factory=dict)
    wrote: dict[str, str] = field(default_factory=dict)
    needs: dict[str, str] = field(default_factory=dict)
    """For each that it wrote: how much of what was there before counts."""
    everything: str = ""
    """The whole project's digest, where what it read isn't known."""

    def paths(self, listing: Listing) -> dict[str, bool]:
        """Those that it may rest on, and for each whether more counts than that it is there."""
        names, opened = set(self.names), set(self.opened)
        while links := [
            (path, target)
            for path in listing.links
            if name_of(path) in names
            and (target := listing[path][1:].split("/"))
            and not (names.issuperset(target) and (name_of(path) not in opened or target[-1] in opened))
        ]:
            for path, target in links:
                names.update(target)
                opened.update(target[-1:] if name_of(path) in opened else ())
        found = {path: False for folder in _named(listing, opened) for path in listing.inside.get(folder, ())}
        for folder in _named(listing, self.searched):
            for path in listing.inside.get(folder, ()):
                if any(one.endswith(_MODULES) for one in (path, *listing.inside.get(path, ()))):
                    found[path] = False
        return found | {path: True for path in _named(listing, names) if path}


def _named(listing: Listing, names: Iterable[str]) -> Iterator[str]:
    return (path for name in names for path in listing.named.get(name, ()))


def gather(
    before: Listing,
    lookups: Sequence[tuple[str, str]] | None,
    folders: Sequence[str],
    wrote: Mapping[str, str],
    notebook: str,
) -> Inputs:
    """`lookups` and `folders` are the guest's, and `wrote` has the versions that the step has left."""
    inputs = Inputs(wrote=dict(wrote), needs=dict.fromkeys(wrote, _CONTENT))
    if lookups is None:
        inputs.everything = before.digest(notebook)
    else:
        spelt = [(how, posixpath.normpath(path)) for how, path in lookups if path]
        inputs.names = sorted({name for _, path in spelt for name in path.split("/")})
        inputs.opened, inputs.searched = (
            _listed(spelt, way, folders, inputs.names) for way in ("open", "import")
        )
        first = _first_uses(spelt, folders, {f"{before.root}/{path}" for path in wrote})
        listed = set(_named(before, inputs.opened))
        inputs.needs = {path: _need(first, f"{before.root}/{path}", parent(path) in listed) for path in wrote}
    inputs.seen = {path: before[path] for path in (*inputs.paths(before), *wrote)}
    return inputs


def _listed(spelt: list[tuple[str, str]], way: str, folders: Sequence[str], names: list[str]) -> list[str]:
    """`.` is a working folder, or any that a process has passed through meanwhile."""
    found = {name_of(path) for how, path in spelt if how == way}
    if "." in found:
        found.update(map(name_of, folders), (name_of(path) for how, path in spelt if how == "look"))
    if ".." in found:
        found.update(names, *(folder.split("/") for folder in folders))
    return sorted(found)


def _first_uses(
    spelt: list[tuple[str, str]], folders: Sequence[str], wrote: set[str]
) -> dict[tuple[str, str], int]:
    """By how, and by a path's end. A write, which excuses all that follows it, counts only by a sure, whole path."""
    first: dict[tuple[str, str], int] = {}
    for place, (how, path) in enumerate(spelt):
        if how != "write":
            first.setdefault((how, path.rpartition("../")[2].lstrip("/")), place)
        elif (
            len(meant := wrote.intersection(posixpath.normpath(posixpath.join(one, path)) for one in folders))
            == 1
        ):
            first.setdefault((how, meant.pop()), place)
    return first


def _need(first: Mapping[tuple[str, str], int], full: str, is_listed: bool) -> str:
    parts, wrote = full.split("/"), first.get(("write", full), math.inf)
    ends = ["/".join(parts[at:]) for at in range(1, len(parts))]
    opened, looked = (min(first.get((how, end), math.inf) for end in ends) for how in ("open", "look"))
    if opened < wrote or wrote == looked:  # the second if no name is known to have led to it
        return _CONTENT
    return _EXISTENCE if is_listed or looked < wrote else _BLIND


def _difference(inputs: Inputs, now: Listing, notebook: str) -> str:
    """How the step would find the project otherwise than it did."""
    if inputs.everything and inputs.everything != now.digest(notebook):
        return "the project has changed, and what the cell read isn't known"
    counts = inputs.paths(now)
    for path in sorted(counts.keys() | inputs.seen.keys()):
        old, new, need = inputs.seen.get(path, ""), now[path], inputs.needs.get(path)
        if need == _BLIND or (
            need and not old and inputs.wrote[path].startswith("d") and new.startswith("d")
        ):
            continue
        if bool(old) != bool(new) or old.startswith("d") != new.startswith("d"):
            return f"{path} {'is gone' if not new else 'has changed' if old else 'is new'}"
        if old != new and (need == _CONTENT if need else counts.get(path)):
            return f"{path} has changed"
    return ""


def verdicts(steps: Sequence[Inputs], project: Listing, notebook: str) -> list[str]:
    """For each step, why a run can't go on from just after it, if it can't.

    It can if running the steps so far again would show each the same files, and leave the project as it is now.
    """
    now, found, displaced = copy.deepcopy(project), list[str](), set[str]()
    for inputs in steps:
        if why := _difference(inputs, now, notebook):
            return found + [why] * (len(steps) - len(found))
        now.update(inputs.wrote)
        displaced = {path for path in (*displaced, *inputs.wrote) if now[path] != project[path]}
        found.append(f"{min(displaced)} is no longer as it was written" if displaced else "")
    return found
