"""Shows the held changes, and applies or discards them. Only the user's own fronts call the last two."""

from __future__ import annotations

import contextlib
import difflib
import filecmp
import itertools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from hashlib import sha256

from zeish_guest.workspace.tree import name_of, within
from zeish_kernel.base.sizes import format_size
from zeish_kernel.errors import RequestRefused
from zeish_kernel.workspace import beneath, earlier, policy, reports, rules
from zeish_kernel.workspace.entries import Change, Entry, stamp_of, version_of
from zeish_kernel.workspace.host_tree import HostTree
from zeish_kernel.workspace.landing import Landing
from zeish_kernel.workspace.project import Project

TOGETHER = policy.WHY[policy.TOGETHER]
_LARGEST_DIFF = 1 << 20
_MOST_LINES_COMPARED = 5000


@dataclass
class Held:
    path: str
    """From the root."""
    verb: str
    """`add`, `change` or `delete`."""
    why: str
    source: str
    """Where it lies, from the root."""
    group: str
    """Those of one group are applied or discarded together."""
    version: str
    """Of the change, and of what it would replace."""


def _there(project: Project, path: str) -> os.stat_result | None:
    try:
        return beneath.status(project.layout.root, path)
    except OSError:
        return None


def listing(project: Project, *, for_guest: bool = False) -> list[Held]:
    """A guest learns only of those that it has, and nothing of a file that doesn't enter."""
    entries = list(
        project.held.values() if for_guest else (e for by in project.layers.values() for e in by.values())
    )
    start, found = project.layout.folder, []
    joined = {project.bundles.unit(entry.place, start) for entry in entries if entry.why == policy.TOGETHER}
    for entry in sorted(entries, key=lambda entry: (entry.place, entry.source)):
        there, unit = _there(project, path := entry.place), project.bundles.unit(path, start)
        verb = (
            "delete"
            if not entry.mode
            else "change"
            if (path in project.own if for_guest else there)
            else "add"
        )
        group = project.bundles.around(path, start) or (
            unit.rstrip("/") if unit in joined else path.removesuffix(".wal")
        )
        state = f"{entry.source} {entry.stamp} {there and stamp_of(there)}".encode(errors="surrogatepass")
        why = policy.WHY.get(entry.why, policy.WHY[""])
        why += f": {rules.printable(name_of(entry.by))}" if entry.why == "branch" else ""
        found.append(Held(path, verb, why, entry.source, group, sha256(state).hexdigest()[:16]))
    return found


def diff(project: Project, held: Held, *, for_guest: bool = False) -> str:
    """It has no control character but newlines and tabs, so it shows all that would be applied."""

    def lines(entry: Entry | None) -> list[str]:
        if not entry or not entry.is_file:
            return (
                [f"a link to {entry.target}" if entry.target else "a folder"] if entry and entry.mode else []
            )
        with beneath.read(project.layout.root, entry.source) as file:
            data = file.read(_LARGEST_DIFF + 1)
        if len(data) > _LARGEST_DIFF or b"\0" in data:
            return [f"{format_size(entry.size)} that can't be shown, in {entry.source}"]
        return data.decode(errors="replace").removesuffix("\n").replace("\r\n", "\n").split("\n")

    there = None if for_guest else _there(project, held.path)
    old = project.own.get(held.path) or (there and Entry(there.st_mode, there.st_size, source=held.path))
    before, after = lines(old), lines(project.own.get(held.source))
    if len(before) + len(after) > _MOST_LINES_COMPARED:  # difflib's time grows with the square
        same = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, before, after)))
        shown = [
            f"@@ from line {same + 1} @@",
            *(f"-{x}" for x in before[same:]),
            *(f"+{x}" for x in after[same:]),
        ]
    else:
        shown = list(difflib.unified_diff(before, after, lineterm=""))[2:]
    return "\n".join(map(rules.printable, shown)) or "Only its time, its mode or its line ends differ."


def table(held: list[Held], project: Project, *, diffs: bool, for_guest: bool = False) -> list[str]:
    lines = []
    for one in held:
        lines.append(f"{one.verb:<7}{rules.printable(one.path)}  ({one.why})")
        if diffs:
            lines += [*(f"    {line}" for line in diff(project, one, for_guest=for_guest).split("\n")), ""]
    return lines


def groups(held: list[Held]) -> dict[str, list[Held]]:
    """By a name that stands for all their versions."""
    found: dict[str, list[Held]] = {}
    for one in held:
        found.setdefault(one.group, []).append(one)
    return {
        sha256(" ".join(one.version for one in group).encode()).hexdigest(): group for group in found.values()
    }


def named(project: Project, names: Collection[str]) -> list[Held]:
    if not (found := groups(listing(project))).keys() >= set(names):
        raise RequestRefused("The changes are no longer those that were shown", "look at them again")
    return [one for name in names for one in found[name]]


def at(project: Project, path: str) -> bool:
    return any(within(place, path) for place in project.layers)


def chosen(project: Project, paths: Collection[str]) -> list[Held]:
    """The changes at and below these paths. Half of a group is refused."""
    held = listing(project)
    found = [one for one in held if any(within(one.path, path) for path in paths)]
    if unknown := [path for path in paths if path and not at(project, path)]:
        raise RequestRefused(
            f"Nothing is held at {reports.some(unknown)}", "list the changes to see their paths"
        )
    groups, versions = {one.group for one in found}, {one.version for one in found}
    if others := [one.path for one in held if one.group in groups and one.version not in versions]:
        raise RequestRefused(f"That belongs with {reports.some(others)}", "name those too, or their folder")
    return found


def settle(host: HostTree, shown: list[Held], *, apply: bool) -> None:
    """Apply or discard whole groups, or nothing if one of them has changed since it was listed."""
    project = host.project
    found = named(project, groups(shown))
    doomed: dict[str, list[Entry]] = {}
    for one in found:
        doomed.setdefault(one.path, []).append(project.own[one.source])
    if apply and (
        twice := [path for path, entries in doomed.items() if len({e.version for e in entries}) > 1]
    ):
        raise RequestRefused(f"Two notebooks hold {reports.some(twice)}", "delete one from its output folder")
    changes = _applied(host, doomed) if apply else {path: Change(project.own.get(path)) for path in doomed}
    (landing := Landing(project)).carry_out(changes, dict.fromkeys(changes, ""), doomed)
    project.ledger.end_runs(doomed)
    host.refresh()
    if landing.failed:
        reason = next(iter(landing.failed.values())).strerror
        raise RequestRefused(
            f"{reports.some(landing.failed)} can't be written ({reason})", "mend that, and try again"
        )


def drop(host: HostTree, out: str, *, only_adopted: bool = False) -> None:
    """Discard the changes in one output folder, whatever others hold at the same places.

    One is adopted if this notebook has the very same by now.
    """
    project, root = host.project, host.project.layout.root

    def is_adopted(entry: Entry) -> bool:
        if not (ours := project.view.get(entry.place)) or not entry.mode:
            return not ours and not entry.mode
        if entry.is_file and ours.is_file:
            with contextlib.suppress(OSError):
                return filecmp.cmp(root / entry.source, root / ours.source, shallow=False)
        return not entry.is_file and version_of(entry) == version_of(ours)

    held = (entry for entries in project.layers.values() for entry in entries.values() if entry.by == out)
    doomed = {entry.place: [entry] for entry in held if not only_adopted or is_adopted(entry)}
    changes = {path: Change(project.own.get(path)) for path in doomed}
    Landing(project).carry_out(changes, dict.fromkeys(changes, ""), doomed)
    host.refresh()


def _applied(host: HostTree, doomed: Mapping[str, list[Entry]]) -> dict[str, Change]:
    """What is applied is the user's from then on."""
    project, changes = host.project, {}
    for path, (entry, *_) in doomed.items():
        if (there := _there(project, path)) and path not in project.own:
            if not (
                unseen := Entry(there.st_mode, there.st_size, version=os.urandom(16).hex(), source=path)
            ).is_folder:
                earlier.keep(project, path, unseen, stays=False)
            elif entry.is_folder:
                changes[path] = Change(None)
                continue
        change = host.moved(entry, same=True)
        changes[path] = change._replace(entry=change.entry and change.entry._replace(by="", made=False))
    return changes
