"""The host's side of a workspace: the project with its held changes, and every write to them."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import filecmp
import io
import itertools
import os
import posixpath
import shutil
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, TypeVar

from zeish_guest.workspace import content
from zeish_guest.workspace.tree import ancestors, join, name_of, parent
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.workspace import beneath, earlier, kinds, policy, released, rules, svg
from zeish_kernel.workspace.data_folders import DataFolders
from zeish_kernel.workspace.entries import Change, Entry, grown_from, version_of
from zeish_kernel.workspace.landing import Landing
from zeish_kernel.workspace.layout import OUT, Layout
from zeish_kernel.workspace.ledger import Ledger
from zeish_kernel.workspace.parties import User
from zeish_kernel.workspace.project import MOST_ENTRIES, Project
from zeish_kernel.workspace.renames import Renames

T = TypeVar("T")
_LARGEST_MERGED = 64 << 20
_MOST_NEWS = 10_000
_LONGEST_STEM = 240


@dataclass
class Landed:
    why: dict[str, str] = field(default_factory=dict)
    """For each path that was written: why it is held, or ""."""
    failed: dict[str, OSError] = field(default_factory=dict)
    kept: list[str] = field(default_factory=list)


class HostTree:
    """One for each kernel. Its methods block, and need `current` around them."""

    unkept_bits = 0o022
    """Of a folder's mode: those that a guest can't give it."""
    conflict = (
        "Changed both here and on the host: {}. The host's version keeps the name, and the kernel's is {}."
    )
    objection = staticmethod(rules.objection)
    shows_progress = True
    adds_lines = False
    """Whether lines go in by an append even where the machine has added none."""
    open_files: contextlib.AbstractAsyncContextManager[object] = contextlib.nullcontext()
    """Held for as long as a file is being sent."""

    def __init__(self, user: User, layout: Layout, owner: str = "") -> None:
        """The writes of one `owner` are those that its undos take back."""
        self.owner = owner
        self.epoch = time.time_ns()
        """When its machine was started or restored."""
        self.ledger = Ledger(user.home, layout.root)
        self.project = self._make_project(user, layout)
        self.conflicts: dict[str, str] = {}
        """Those that the user hasn't been told of: where the kernel's version of each path is now."""
        self.news: dict[str, bool] = {}
        """The first paths that it has written since the last report, and whether each had a file."""
        self.is_refreshing = False
        self._renames = Renames(self.project, user.notebook)
        self._home: User | None = user
        self._spent: set[tuple[str, str]] = set()

    def _make_project(self, user: User, layout: Layout) -> Project:
        data = DataFolders(user)
        elsewhere = (
            path for path in (user.home.path.resolve(), *data.real) if path.is_relative_to(layout.root)
        )
        never = {path.relative_to(layout.root).as_posix() for path in elsewhere}
        if user.settings.env_file and user.settings.masked_envs:
            never.add(os.path.relpath(layout.root / user.settings.env_file, layout.root).replace(os.sep, "/"))
        return Project(layout, user.settings, self.ledger, data.guest_path, never)

    async def run(self, work: Callable[[Project], T]) -> T:
        """In a thread, and within `current`."""

        def locked() -> T:
            with self.current() as project:
                return work(project)

        return await to_the_end(asyncio.to_thread(locked))

    @contextlib.contextmanager
    def current(self) -> Iterator[Project]:
        with self.ledger.locked():
            if user := self._home:
                self._home = None
                released.take_in(user.home, self.project)
            self.is_refreshing = True
            try:
                self.refresh()
            finally:
                self.is_refreshing = False
            yield self.project

    def refresh(self) -> None:
        changed = self.project.refresh()
        for follow in (self._renames.follow_folders, self._renames.follow):
            with contextlib.suppress(OSError):  # it then keeps its name
                changed |= follow()
        if self.project.held:
            self._mend(changed)
        name = f"conflicts {self.project.layout.out!a}"
        if changed and self.owner and (told := self.ledger.note(name)):
            self.conflicts |= told
            self.ledger.note(name, {})

    @property
    def keeps_outputs(self) -> bool:
        """Whether a restore leaves the host as it is."""
        return self.project.settings.workspace == "copy" and not self.project.layout.trunk

    def begin_epoch(self) -> None:
        self.epoch, self._spent = time.time_ns(), set()

    async def measure(self) -> None:
        """Before a machine's changes are weighed against the `room`."""

    def room(self) -> tuple[float, int, str]:
        """How many more bytes and entries a machine may write, and what to say of those past that."""
        project, quota = self.project, self.project.settings.workspace_quota
        full = f"past the {format_size(quota)} of `workspace_quota`, or too many files: raise it, or delete outputs"
        return quota - project.written[project.layout.out], MOST_ENTRIES * 9 // 10 - len(project.own), full

    def spool(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """For a machine's files, until they land."""
        return content.spool(self.project.scratch)

    def frees(self, old: Entry) -> bool:
        """Whether its bytes go back to the `room` once it is replaced."""
        in_place = self.project.settings.workspace in ("sync", "direct")
        return old.by == self.project.layout.out and (old.made or in_place)

    def land(self, changes: Mapping[str, Change], given: Mapping[str, str], unsent: Container[str]) -> Landed:
        """Land or hold each change. `given` are the reasons that only its history shows.

        The machine may never get those that are `unsent`, so its base can't speak for their runs.
        """
        project, changes, given = self.project, dict(changes), dict(given)
        for path in changes if project.settings.workspace in ("add", "sync") else ():
            if (
                path.casefold().endswith(".svg")
                and given.get(path) != ""
                and not self._only_draws(path, changes[path])
            ):
                given[path] = "page"
        why = policy.decide(project, {path: change.entry for path, change in changes.items()}, given)
        for path in why.keys() - changes.keys():
            if why[path]:
                del why[path]
            else:
                changes[path] = self.moved(project.held[path], same=True)
        before = {path: version_of(project.view.get(path)) for path in changes}
        for path in itertools.islice(changes, _MOST_NEWS - len(self.news)):
            self.news.setdefault(path, path in project.view and not project.view[path].is_folder)
        landed = self._carry_out(changes, why)
        refused = {
            path: changes[path]
            for path, error in landed.failed.items()
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) and not why[path]
        }
        if refused:
            again = self._carry_out(refused, dict.fromkeys(refused, "refused"))
            landed.why |= again.why
            landed.failed = {path: error for path, error in landed.failed.items() if path not in again.why}
        steps = [
            (p, old, new) for p, old in before.items() if (new := version_of(project.view.get(p))) != old
        ]
        now = time.time_ns()
        self.ledger.wrote(self.owner, self.epoch, now, [step for step in steps if step[0] not in unsent])
        self.ledger.wrote(self.owner, -now, now, [step for step in steps if step[0] in unsent])
        self._spent.difference_update((path, old) for path, old, _ in steps)
        self._spent.update((path, new) for path, _, new in steps if changes[path].patch)
        if landed.kept:
            earlier.expire(project)
        return landed

    def _only_draws(self, path: str, change: Change) -> bool:
        if not change.entry or not change.entry.is_file or change.entry is self.project.own.get(path):
            return True
        with tempfile.TemporaryFile(dir=self.project.scratch, buffering=0) as file:
            if change.basis:
                with beneath.read(self.project.layout.root, change.basis.source) as basis:
                    shutil.copyfileobj(basis, file)
            if change.patch:
                change.patch.write_to(file.fileno())
            file.seek(0)
            return svg.is_inert(file)

    @staticmethod
    def moved(entry: Entry, *, same: bool = False) -> Change:
        """The change that gives a path this entry, which lies elsewhere on the host."""
        has_content = entry.is_file or (entry.target and not entry.place)
        return Change(entry if entry.mode else None, None, entry if has_content else None, same)

    def _carry_out(self, changes: Mapping[str, Change], why: Mapping[str, str]) -> Landed:
        project, landing = self.project, Landing(self.project, self._spent)
        if any(why.values()):
            with contextlib.suppress(OSError):
                self._renames.claim()
        try:
            landing.carry_out(
                changes,
                why,
                {p: [*filter(project.may_move, project.candidates(p))] for p in changes if p in project.held},
            )
        finally:
            project.refresh()
        return Landed(
            {path: why[path] for path in changes if path not in landing.failed}, landing.failed, landing.kept
        )

    def beside(self, path: str, taken: Container[str] = ()) -> str:
        """A free name for the kernel's version."""
        stem, suffix = posixpath.splitext(path)
        if len(raw := os.fsencode(name_of(path))) > _LONGEST_STEM:
            stem, suffix = join(parent(path), f"{name_of(path)[:40]}-{zlib.crc32(raw):x}"), suffix[:10]
        names = (f"{stem}.guest-{number}{suffix}" for number in itertools.count(1))
        return next(name for name in names if name not in taken and not self.project.has(name))

    def _mend(self, changed: set[str]) -> None:
        """Where the user has changed the project under a held change, the user's shows, and the other moves aside.

        In a dataset all that is held does, or kernels would see a mixture.
        """
        project, changes, asides = self.project, dict[str, Change](), dict[str, str]()
        for path in changed.union(*map(ancestors, changed)):
            held, own = project.held.get(path), project.own.get(path)
            is_in_the_way = not held and own and not own.is_folder and project.held_below.get(path)
            bundle = project.bundles.around(path, project.layout.folder) if held or is_in_the_way else ""
            is_overtaken = held and (
                self._is_overtaken(path, held, own)
                if own
                else not project.is_lent(path) and (not held.mode or (bundle and held.over))
            )
            if not (is_in_the_way or is_overtaken) or (held and not project.may_move(held)):
                continue
            is_part = bundle and (own or project.held_below.get(bundle))
            if held and ((not held.mode and not is_part) or (own and held.is_folder and own.is_folder)):
                changes[path] = Change(own)
            elif held and own and held.is_file and own.is_file and (merged := self._merged(held, own)):
                changes[path] = merged
            elif (top := bundle or path) not in asides:
                asides[top] = self.beside(top)
        changes |= self._aside(asides) if asides else {}
        if changes:
            self._carry_out(
                changes, {p: "conflict" * (c.entry is not project.own.get(p)) for p, c in changes.items()}
            )

    def _aside(self, asides: Mapping[str, str]) -> dict[str, Change]:
        """The ledger tells each one's kernel, which may be another process."""
        project, changes, told = self.project, {}, defaultdict[str, dict[str, str]](dict)
        for path, entry in project.held.items():
            tops = (*reversed([*ancestors(path)]), path, path.removesuffix(".wal"))
            if project.may_move(entry) and (top := next((top for top in tops if top in asides), "")):
                changes[path] = Change(project.own.get(path))
                if entry.mode:
                    changes[asides[top] + path[len(top) :]] = self.moved(entry)
                    told[f"conflicts {entry.by!a}"][top] = asides[top]
        for name, news in told.items():
            self.ledger.note(name, (self.ledger.note(name) or {}) | news)
        return changes

    def _is_overtaken(self, path: str, held: Entry, own: Entry) -> bool:
        if own.is_folder and not held.is_folder:
            return any(inner in self.project.view for inner in self.project.tree.inside[path])
        version, _, digest = (held.over or "").partition(".#")
        if held.over is None or version == own.version:
            return False
        return not digest or not self.project.mark_of(path).endswith(f".#{digest}")

    def _merged(self, held: Entry, own: Entry) -> Change | None:
        """If one file can have all that both do: they are equal, or the user has only added lines."""
        root, size = self.project.layout.root, grown_from(held.over or "", own)
        with contextlib.suppress(OSError):
            if filecmp.cmp(root / held.source, root / own.source, shallow=False):
                return Change(own)
            if size and kinds.is_lines(own.source) and max(own.size, held.size) < _LARGEST_MERGED:
                with beneath.read(root, held.source) as ours, beneath.read(root, own.source) as theirs:
                    if set(theirs.read(size).splitlines(True)) <= set(ours):
                        patch = content.Patch(io.BytesIO())
                        patch.add(held.size, theirs.read(own.size - size))
                        self._spent.add((held.place, held.version))
                        return Change(held._replace(version="", mtime=own.mtime), patch, held, same=True)
        return None

    def exact(self, path: str, version: str) -> Entry | None:
        """The file that a guest names, if it has entered or would."""
        project = self.project
        present = (project.view.get(path), None if OUT in path.split("/") else project.own.get(path))
        entry = next((e for e in present if e and e.version == version), None) or earlier.find(
            project, path, version
        )
        return entry if entry and entry.is_file else None

    def find(self, path: str, version: str) -> Entry | None:
        """The content for a placeholder: its own version, wherever that is now, or else the present one."""
        moved = (entry for entry in self.project.view.values() if entry.version == version)
        entry = self.exact(path, version) or next(moved, None) or self.project.view.get(path)
        return entry if entry and entry.is_file else None

    def close(self) -> None:
        try:
            if not self._home:
                with self.current() as project:  # the notebook may have been renamed since its last cell
                    earlier.expire(project)
                    if not project.trouble:
                        self.ledger.thin(project.own.values())
        finally:
            self.project.tree.close()
            self.ledger.close()
