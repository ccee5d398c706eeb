"""One listing of a machine's changes, on its way to the host. Every name and size here is a hostile guest's word."""

from __future__ import annotations

import errno
import io
import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from zeish_guest.workspace import content
from zeish_guest.workspace.content import SMALL, Patch
from zeish_guest.workspace.tree import ancestors, parent
from zeish_kernel.base.fields import Answer
from zeish_kernel.errors import GuestError
from zeish_kernel.workspace import rules
from zeish_kernel.workspace.entries import (
    LEAST_CHARGE,
    MOST_ID,
    Change,
    Entry,
    entry_of,
    version_of,
    without_content,
)
from zeish_kernel.workspace.peer import STALE, Peer
from zeish_kernel.workspace.project import Project
from zeish_kernel.workspace.reconcile import Outcome, reconcile

_TO_COME = Patch(io.BytesIO())


def nonsense() -> GuestError:
    return GuestError("The guest sent something else than the files it offered", cure="restart the kernel")


def _owner(ids: list[object]) -> tuple[int, int] | None:
    match ids:
        case [int(uid), int(gid)] if min(uid, gid) >= 0 and max(uid, gid) <= MOST_ID:
            return int(uid), int(gid)
    return None


@dataclass
class Offer:
    changes: dict[str, Entry | None] = field(default_factory=dict)
    was: dict[str, str] = field(default_factory=dict)
    """Where the base has the same file."""
    lazy: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For a placeholder: the path and the version of its content."""
    refused: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, answer: Answer, by: str, objection: Callable[[str], str | None] = rules.objection) -> Offer:
        offer = cls()
        for row in answer.each("changes", list):
            match row:
                case [str(path), int(mode), int(size), int(mtime), str(target), str(was), *ids] if (
                    0 <= size < 1 << 50
                ):
                    kind, mode = mode & 0o170000, mode & 0o170777
                case _:
                    raise nonsense()
            owner = _owner(ids)
            if why := objection(path):
                offer.refused[path] = why
            elif kind == stat.S_IFREG:
                offer.changes[path] = Entry(
                    mode, size, max(0, min(mtime, 1 << 62)), "", "", by, True, owner=owner
                )
                offer.was[path] = was
            elif kind == stat.S_IFDIR or (
                kind == stat.S_IFLNK and 0 < len(target) < 2000 and target.isprintable()
            ):
                entry = without_content(mode, target if kind == stat.S_IFLNK else "", owner)
                offer.changes[path] = entry._replace(by=by, made=True)
            elif kind:
                offer.refused[path] = "a link that can't be used"
            else:
                offer.changes[path] = None
        for row in answer.each("lazy", list):
            match row:
                case [str(path), str(source), str(version), size] if (
                    e := offer.changes.get(path)
                ) and e.size == size:
                    offer.lazy[path] = source, version
        return offer


class Transfer:
    """Its methods block."""

    def __init__(self, peer: Peer, offer: Offer, skipped: dict[str, str]) -> None:
        self._peer, self._host, self._offer, self._skipped = peer, peer.host, offer, skipped
        self.changes: dict[str, Change] = {}
        """By the path in the machine."""
        self.conflicts: dict[str, str] = {}
        self.versions: dict[str, str] = {}
        """What the base is to say of those that are settled."""
        self.held: list[str] = []
        self.was_overtaken = False
        """Another writer has changed one of its paths on the host since the plan."""
        self._expected: dict[str, str] = {}
        self._given: dict[str, str] = {}
        self._moved = set(offer.was.values())

    def plan(self, project: Project) -> None:
        peer, offer, view = self._peer, self._offer, project.view
        suspects = {path for path in peer.pending | peer.waiting if not peer.is_gated(path)} | peer.left_out
        for folder in {
            above for path, entry in offer.changes.items() if not entry for above in ancestors(path)
        }:
            if folder in view and not view[folder].source:  # only what is held in it keeps it there
                offer.changes.setdefault(folder, entry_of(view[folder].version, project.layout.out))
        outcome = reconcile(peer.base, view, suspects, offer.changes)
        for path in list(outcome.conflicts) if peer.booted else ():
            # A disk that outlived its machine is behind with its files, or with its base.
            ours, theirs = offer.changes[path], view.get(path)
            if ours and theirs and ours.is_file and theirs.is_file:
                is_ours = theirs.by == project.layout.out
                if ours.mtime == theirs.mtime or (is_ours and ours.mtime < theirs.mtime):
                    outcome.overruled.add(outcome.conflicts.pop(path))
        self.conflicts = outcome.conflicts
        self._widen_conflicts(project, outcome)
        for path in outcome.overruled:
            ours = offer.changes[path]
            self.versions[path] = (
                ours.version
                if ours and ours.version and ours.version == version_of(view.get(path))
                else STALE
            )
        for path, entry in (outcome.out | {path: offer.changes[path] for path in self.conflicts}).items():
            self._expected[path] = version_of(view.get(path))
            self.changes[path] = self._change(project, path, entry)
        self._hold_to_quota(project)

    def _widen_conflicts(self, project: Project, outcome: Outcome) -> None:
        """A dataset that both sides have changed in one place is kept twice, and each whole."""
        offer, start = self._offer, project.layout.folder
        tops = {project.bundles.around(path, start) for path in self.conflicts} - {""}
        for path in [*self._peer.base, *offer.changes] if tops else ():
            if (top := project.bundles.around(path, start)) in tops:
                if path not in offer.changes:
                    offer.changes[path], offer.was[path] = (
                        entry_of(self._peer.base[path], project.layout.out),
                        "",
                    )
                outcome.out.pop(path, None)
                outcome.overruled.add(path)
                if offer.changes[path]:
                    self.conflicts[path] = top
        outcome.overruled -= self.conflicts.keys()

    def _change(self, project: Project, path: str, entry: Entry | None) -> Change:
        own = project.own.get(path)
        if not entry or not entry.is_file:
            is_alike = entry and own and (own.target, own.owner) == (entry.target, entry.owner)
            is_alike = is_alike and entry and own and not (own.mode ^ entry.mode) & ~self._host.unkept_bits
            return Change(own if is_alike and path not in self.conflicts else entry)
        was, again = self._offer.was[path], self._peer.again.get(path, "")
        if again and re.fullmatch(rf"{entry.size:x}\.{entry.mtime:x}\.[0-9a-f.-]{{1,80}}", again):
            entry = entry._replace(version=again)
        if (
            (lazy := self._offer.lazy.get(path))
            and (basis := self._host.exact(*lazy))
            and basis.size == entry.size
        ):
            return Change(entry, None, basis)
        may_be_own = own and (own.size, own.mtime) == (entry.size, entry.mtime)
        basis = own if may_be_own else project.view.get(was or path) or own
        if not was and path in self._moved:  # that file has another name now
            basis = None
        is_of_use = basis and (basis.size > SMALL or basis.size == entry.size or was not in ("", path))
        # With a log, the file isn't all of a database.
        is_whole = basis and basis.is_file and basis.stamp.count(".") == 3
        return Change(entry, _TO_COME, basis if is_of_use and is_whole else None, was == path)

    def _hold_to_quota(self, project: Project) -> None:
        (room, places, full), costs = self._host.room(), {}
        for path, (entry, *_) in self.changes.items():
            old = project.view.get(path) if path not in self.conflicts else None
            costs[path] = max(entry.size, LEAST_CHARGE) if entry else 0
            costs[path] -= max(old.size, LEAST_CHARGE) if old and self._host.frees(old) else 0
        over = set()
        for path in sorted(costs, key=costs.__getitem__):
            places -= path not in project.view
            if costs[path] > max(room, 0) or (places < 0 and path not in project.view):
                over.add(path)
            else:
                room -= costs[path]
        self._skipped |= dict.fromkeys(over, full)
        self.leave(over)

    def leave(self, paths: set[str]) -> None:
        """These wait for a later round, with all that belongs with them, lies in them or has been renamed to them."""
        project = self._host.project
        if not (paths := paths & self.changes.keys()):
            return
        paths |= {self._offer.was.get(path, "") for path in paths} - {""}
        units = {project.bundles.unit(path, project.layout.folder) for path in paths}
        above = {folder for path in paths for folder in ancestors(path)}
        for path, (entry, *_) in sorted(self.changes.items()):
            is_in_the_way = path in above and not (entry and entry.is_folder)
            if (
                is_in_the_way
                or parent(path) in paths
                or project.bundles.unit(path, project.layout.folder) in units
            ):
                paths.add(path)
                del self.changes[path]

    def wanted(self) -> dict[str, tuple[int, content.Sums]]:
        files: dict[str, tuple[int, content.Sums]] = {}
        for path, (entry, patch, basis, _) in self.changes.items():
            if entry and patch:
                files[path] = entry.size, []
                if basis:
                    try:
                        with self._host.project.reading(basis) as (file, size):
                            files[path] = entry.size, content.sums(file, min(size, entry.size))
                    except OSError:
                        self.changes[path] = self.changes[path]._replace(basis=None)
        return files

    def land(self, project: Project, patches: Mapping[str, Patch]) -> dict[str, str]:
        """Returns what the base is to say."""
        view, own = project.view, project.own
        overtaken = {
            path
            for path, change in self.changes.items()
            if version_of(view.get(path)) != self._expected[path]
            or (change.basis and change.basis.stamp and own.get(change.basis.source) != change.basis)
        }
        self.was_overtaken = bool(overtaken)
        self.leave(overtaken)
        changes, names, aside = {}, {}, dict[str, str]()
        for path, change in self.changes.items():
            if path in patches:
                change = Change(change.entry, patches[path], change.basis, change.same)
            if top := self.conflicts.get(path):
                self.versions[path] = STALE
                if top == path and self._is_as(change, view.get(path), exactly=False):
                    continue
                name, version = self._peer.beside.get(top, ("", ""))
                is_free = name and version_of(view.get(name)) == version
                aside[top] = aside.get(top) or (name if is_free else self._host.beside(top, self.changes))
                change = change._replace(same=False)
            elif self._is_as(change, own.get(path), exactly=True):
                change = Change(own[path])
            elif self._is_as(change, view.get(path), exactly=True):
                self.versions[path] = view[path].version
                continue
            names[path] = aside[top] + path[len(top) :] if top else path
            changes[names[path]] = change
            self._examine(project, path, names[path], change)
        landed = self._host.land(changes, self._given, changes.keys() - names.keys())
        for path, name in names.items():
            if error := landed.failed.get(name):
                self.versions.pop(path, None)
                self.was_overtaken |= error.errno == errno.ESTALE
                if error.errno not in (errno.EBUSY, errno.ESTALE):
                    self._skipped[path] = f"on the host: {error.strerror}"
            elif name == path:
                self._peer.again.pop(path, None)
                is_gone = not changes[path].entry and path in view
                self.versions[path] = "" if is_gone else version_of(view.get(path))
        for top, name in aside.items():
            if name in view and self._peer.beside.get(top, [""])[0] != name:
                self._host.conflicts[top] = name
            self._peer.beside[top] = name, version_of(view.get(name))
        self.held = [path for path, why in landed.why.items() if why]
        return self.versions

    @staticmethod
    def _is_as(change: Change, entry: Entry | None, *, exactly: bool) -> bool:
        """Whether a file has the content of one of the host's, and its time and mode if `exactly`."""
        new, patch = change.entry, change.patch
        if not (new and entry and change.basis is entry) or (
            patch and (patch.pieces or patch.size != entry.size)
        ):
            return False
        return not exactly or (new.mtime, new.mode, new.owner) == (entry.mtime, entry.mode, entry.owner)

    def _examine(self, project: Project, path: str, name: str, change: Change) -> None:
        """Finds the reasons to hold it that its name doesn't show."""
        entry, own, was = change.entry, project.own.get(name), self._offer.was.get(path)
        if not entry or not entry.is_file or entry is own:
            return
        if own and own.is_file and project.is_locked(name):
            self._given[name] = "locked"
        source = project.own.get(was) if was and was != path and not self._offer.changes.get(was) else None
        is_users = (source and not source.made) or any(
            project.held[one].why == "renamed" for one in (name, was) if one in project.held
        )
        if is_users and project.settings.workspace != "direct":
            self._given[name] = "renamed"
