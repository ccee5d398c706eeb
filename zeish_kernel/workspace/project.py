"""The tree that a machine is to have: the project, with the held changes laid over it. This only reads."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from zeish_guest.workspace import content, sqlite
from zeish_guest.workspace.tree import Tree, ancestors, is_environment, name_of, parent, within
from zeish_kernel.base.file_identity import identity
from zeish_kernel.errors import RequestRefused
from zeish_kernel.settings import Settings
from zeish_kernel.workspace import beneath, kinds, rules
from zeish_kernel.workspace.entries import DELETED, LEAST_CHARGE, Entry, stamp_of, version_of, without_content
from zeish_kernel.workspace.kinds import Bundles
from zeish_kernel.workspace.layout import EARLIER, OURS, OUT, Layout, split_output
from zeish_kernel.workspace.ledger import Ledger

MOST_ENTRIES = 200_000
CLAIM = f"{OURS}/notebook"
_LARGEST_HASHED = 1 << 30
_IMPLIED = without_content(stat.S_IFDIR | 0o755)
_KINDS = (DELETED, stat.S_IFDIR, stat.S_IFLNK)
# Another computer's writes to these raise no event here.
_REMOTE = re.compile("nfs|cifs|smb|9p|fuse|virtiofs|ceph|lustre|gpfs|afs|vboxsf|beegfs")


class Claim(NamedTuple):
    """Whose an output folder is."""

    notebook: str = ""
    """Its identity."""
    shared: bool = False
    """The project's other notebooks get what is held there."""


def write_marker(layout: Layout, entry: Entry) -> None:
    """It names its place as a held file does, so that both move with a folder above the notebook."""
    row = layout.output_of(entry.place), entry.mode, entry.target, entry.why, entry.over
    beneath.write(layout.root, layout.marker_of(entry.place), json.dumps(row).encode())


def _remote_devices() -> set[int]:
    if sys.platform != "linux":
        return set()
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        rows = [line.split()[2] for line in mounts if _REMOTE.match(line.partition(" - ")[2])]
    return {os.makedev(*map(int, row.split(":"))) for row in rows}


class Project:
    """Its tables are by the path in a machine. Hold the ledger's lock for `refresh`, and to walk them."""

    def __init__(
        self,
        layout: Layout,
        settings: Settings,
        ledger: Ledger,
        outside: Callable[[Path], str | None],
        never: set[str],
    ) -> None:
        """`outside` gives the guest's path for a link's target beyond the root, if it may read that."""
        self.layout, self.settings, self.ledger = layout, settings, ledger
        self._outside, self._never, self._remote = outside, never, _remote_devices()
        self.tree = Tree(str(layout.root), self._describe, MOST_ENTRIES)
        self.scratch = str(ledger.folder)
        self.own = self.tree.entries
        """All that is listed, by where it lies."""
        self.layers: dict[str, dict[str, Entry]] = {}
        """What every notebook has held, by source."""
        self.held: dict[str, Entry] = {}
        """The one of those that this notebook gets."""
        self.view: dict[str, Entry] = {}
        self.claims: dict[str, Claim] = {}
        self.private: set[str] = set()
        self.links_outside: set[str] = set()
        self._withheld: set[str] = set()
        """What has lain on the host without entering: those two kinds, and all others."""
        self.moved: dict[str, str] = {}
        """The folders that the user has renamed, by their old paths, until what is held there has followed."""
        self.held_below: Counter[str] = Counter()
        self.bundles = Bundles()
        self.reviews = 0
        """Rises when a held change, or what it would replace, is another."""
        self.size = 0
        self._users_files: Counter[str] = Counter()
        self.written: Counter[str] = Counter()
        """By output folder: what counts towards its notebook's quota."""
        self.followers: list[set[str]] = []
        """Each gets the paths that change."""
        self.trouble = ""
        """Why none of the user's files enter."""
        self.ignores: rules.Ignores = lambda path: True
        self._admitted = [*settings.workspace_admit, *[".gitignore", ".gitattributes"] * settings.has_git]
        self._admits = rules.matcher(self._admitted)
        self._ignore_file: object = ...

    def _ignore_file_now(self) -> str | None:
        with contextlib.suppress(OSError):
            return stamp_of(os.stat(self.layout.root / rules.IGNORE_FILE))
        return None

    def is_stale(self) -> bool:
        return self.tree.is_stale() or self._ignore_file_now() != self._ignore_file

    def refresh(self, *, everything: bool = False) -> set[str]:
        """Returns the paths at which the project or what is held has changed."""
        if (now := self._ignore_file_now()) != self._ignore_file:
            self._ignore_file = now
            self._read_ignores()
        paths = set()
        for source, old in self.tree.refresh().items():
            new, output = self.own.get(source), OUT in source and split_output(source)
            for entry, sign in ((old, -1), (new, 1)):
                if entry and entry.is_file and not entry.made:
                    self._users_files[parent(source)] += sign
                if entry and entry.by:
                    self.written[entry.by] += sign * max(entry.size, LEAST_CHARGE)
            if not output:
                paths.add(source)
            elif output[1] == CLAIM:
                everything = True
                self.claims = {
                    out: claim for out, claim in self.claims.items() if f"{out}/{CLAIM}" in self.own
                }
            if old and old.place:
                del self.layers[old.place][source]
                paths.add(old.place)
            if new and new.place:
                self.layers.setdefault(new.place, {})[source] = new
                paths.add(new.place)
        self.moved |= self.ledger.see_folders(
            self.own[path] for path in paths if path in self.tree.inside and path in self.own
        )
        paths.update(self.layers if everything else ())
        for path in paths:
            self._update(path)
        return paths

    def candidates(self, path: str) -> list[Entry]:
        """What is held for a path that this notebook gets. One of unknown age gives way to a newer file."""
        if not (layers := self.layers.get(path)):
            return []
        own, shares = (
            self.own.get(path),
            (self.settings.workspace != "copy" or self.layout.trunk) and not self.trouble,
        )
        return [
            entry
            for entry in layers.values()
            if entry.by in (self.layout.out, self.layout.trunk)
            or (shares and self.claims.get(entry.by, Claim()).shared)
            if entry.over is not None or not own or (entry.mtime >= own.mtime and not own.is_folder)
        ]

    def may_move(self, held: Entry) -> bool:
        """A notebook's clone reads what others hold, and leaves it as it is."""
        return not self.layout.trunk or held.by == self.layout.out

    def is_lent(self, path: str) -> bool:
        """Whether another holds something there, which this one can only hide."""
        return any(entry.mode and not self.may_move(entry) for entry in self.candidates(path))

    def _update(self, path: str) -> None:
        entry = self.own.get(path) if name_of(path) != OUT else None
        if path in self.layers:
            self.reviews += 1
            was, top = (
                self.held.pop(path, None),
                max(self.candidates(path), key=lambda e: (self.may_move(e), e.mtime), default=None),
            )
            if top:
                self.held[path], entry = top, top if top.mode else None
            elif not self.layers[path]:
                del self.layers[path]
            if step := bool(top and top.mode) - bool(was and was.mode):
                for folder in ancestors(path):
                    self.held_below[folder] += step
                    if self.held_below[folder] <= 1:
                        self._update(folder)
        entry = entry or (_IMPLIED if self.held_below.get(path) else None)
        old = self.view.get(path)
        if entry:
            self.view[path] = entry
        elif old:
            del self.view[path]
        if there := entry or self.own.get(path):
            self.bundles.see(path, there.is_folder)
        self.size += (entry.size if entry else 0) - (old.size if old else 0)
        if version_of(entry) != version_of(old):
            for follower in self.followers:
                follower.add(path)

    @contextlib.contextmanager
    def reading(self, entry: Entry) -> Iterator[tuple[IO[bytes], int]]:
        """A file's present content, and its size. This needs no lock. A database that changes meanwhile raises."""
        full = str(self.layout.root / entry.source)

        def stamps() -> list[str]:
            return [stamp_of(os.stat(path)) for path in (full, full + sqlite.WAL) if os.path.exists(path)]

        with beneath.read(self.layout.root, entry.source) as file:
            content.outlast_tick((status := os.fstat(file.fileno())).st_ctime_ns)
            before = status.st_size % sqlite.SMALLEST_PAGE == 0 and sqlite.is_database(full) and stamps()
            with content.settled(full, file, status.st_size, self.scratch) as settled:
                yield settled
            if before and before != stamps():
                raise sqlite.busy()

    def has(self, path: str) -> bool:
        """Anything there, whether or not it enters."""
        return path in self.view or os.path.lexists(self.layout.root / path)

    def is_locked(self, path: str) -> bool:
        """By a program of the user's. A database takes a change in a transaction, and so doesn't count."""
        full = f"{self.tree.root}/{path}"
        return content.is_locked(full) and not sqlite.is_database(full)

    def stamp(self, path: str, status: os.stat_result) -> str:
        """A new folder may get a deleted one's inode, so its birth counts too."""
        birth = stat.S_ISDIR(status.st_mode) and identity(self.layout.root / path)
        return f"{stamp_of(status)}.{birth}" if birth else stamp_of(status)

    def mark_of(self, path: str, *, with_content: bool = True) -> str:
        """The project's version, and after it a hash, since a touch or a checkpoint is no edit."""
        own, held = self.own.get(path), self.held.get(path)
        if not own or not own.is_file or not with_content or own.size > _LARGEST_HASHED:
            return version_of(own)
        if held and held.over and held.over.startswith(f"{own.version}.#"):
            return held.over
        with contextlib.suppress(OSError), self.reading(own) as (file, _):
            return f"{own.version}.#{hashlib.file_digest(file, 'sha1').hexdigest()}"  # type: ignore[call-overload]
        return own.version

    def has_users_data(self, folder: str) -> bool:
        folders = (inner for inner, count in self._users_files.items() if count and within(inner, folder))
        paths = (path for inner in folders for path in self.tree.inside[inner])
        return any(self.own[p].is_file and not self.own[p].made and not kinds.danger(p) for p in paths)

    def has_unlisted(self, folder: str, but_for: tuple[str, ...]) -> bool:
        with contextlib.suppress(OSError):
            names = (
                name for name in os.listdir(self.layout.root / folder) if f"{folder}/{name}" not in self.own
            )
            return any(name not in but_for and not name.endswith(sqlite.JOURNALS) for name in names)
        return False

    def is_withheld(self, path: str) -> bool:
        """Whether the host has something there that doesn't enter."""
        return path in self._withheld and path not in self.own and os.path.lexists(self.layout.root / path)

    def _describe(self, path: str, status: os.stat_result, log: str) -> Entry | None:
        stamp, mode = self.stamp(path, status) + (log and f".{log}"), status.st_mode
        if (is_folder := stat.S_ISDIR(mode)) and status.st_dev in self._remote:
            self.tree.close()
        if OUT in path and (output := split_output(path)):
            return self._describe_output(path, *output, status, stamp)
        facts, name = self.ledger.facts(stamp), name_of(path)
        tested, enters, target = f"{path}/" if is_folder else path, False, None
        if is_folder and (name == OUT or within(self.layout.folder, path)) and not beneath.is_link(status):
            enters = True
        elif rules.is_never_copied(name) or path in self._never or self.ignores(tested):
            pass
        elif not facts and rules.is_private(path) and not self._is_admitted(tested):
            self.private.add(path)
        elif not beneath.is_link(status):
            enters = not is_environment(f"{self.tree.root}/{path}") if is_folder else stat.S_ISREG(mode)
        elif not (enters := bool(target := self._target(path))):
            self.links_outside.add(path)
        if not enters:
            self._withheld.add(path)
            return None
        mode, version, *rest = facts or (mode & ~0o7000, stamp)
        if is_folder or target:
            mode, _, _, target, version, *_ = without_content(
                stat.S_IFLNK | 0o777 if target else mode, target or ""
            )
            return Entry(mode, 0, 0, target, version, *rest, source=path, stamp=stamp)  # type: ignore[misc,arg-type]
        return Entry(mode, status.st_size, status.st_mtime_ns, "", version, *rest, source=path, stamp=stamp)  # type: ignore[misc,arg-type]

    def _is_admitted(self, path: str) -> bool:
        return self._admits(path) or (
            path[-1] == "/" and any(p.lstrip("/").startswith(path) for p in self._admitted)
        )

    def _describe_output(
        self, source: str, out: str, name: str, status: os.stat_result, stamp: str
    ) -> Entry | None:
        entry = Entry(status.st_mode & ~0o7000, by=out, made=True, source=source, stamp=stamp)
        if name == EARLIER or beneath.is_link(status) or not (entry.is_folder or (entry.is_file and name)):
            return None
        if entry.is_folder:
            return entry
        entry = entry._replace(size=status.st_size, mtime=status.st_mtime_ns, version=stamp)
        if parent(name) == OURS:
            return self._read_marker(entry, name == CLAIM)
        place = self.layout.of_owner(out).place_of(name)
        if facts := self.ledger.facts(stamp):
            entry = entry._replace(mode=facts[0], version=facts[1], why=facts[4], over=facts[5])
        return entry._replace(place=place) if place and not rules.objection(place) else entry

    def _read_marker(self, entry: Entry, is_claim: bool) -> Entry | None:
        """It may have come with a stranger's project."""
        with (
            contextlib.suppress(ValueError, RecursionError),
            beneath.read(self.layout.root, entry.source) as file,
        ):
            match json.loads(file.read(1 << 16)):
                case [str(notebook), bool(shared)] if is_claim:
                    self.claims[entry.by] = Claim(notebook, shared)
                    return entry
                case [str(name), int(mode), str(target), str(why), str(over)] if 0 <= mode < 1 << 16:
                    place = self.layout.of_owner(entry.by).place_of(name)
                    is_of_a_kind = stat.S_IFMT(mode) in _KINDS and bool(target) == stat.S_ISLNK(mode)
                    if is_of_a_kind and place and not rules.objection(place):
                        known = entry.by, True, why, over, entry.source, entry.stamp, place
                        return Entry(
                            mode, 0, entry.mtime, target, without_content(mode, target).version, *known
                        )
        return None

    def _target(self, path: str) -> str | None:
        """It enters as a link, so what it leads to is there only if that may enter by its own name."""
        root, link = self.layout.root, self.layout.root / path
        if not (real := Path(os.path.realpath(link))).is_relative_to(root):
            return self._outside(real)
        written = os.readlink(link)
        is_followable = Path(os.path.normpath(link.parent / written)).is_relative_to(root) and (
            self.layout.guest_root == str(root) or not os.path.isabs(written)
        )
        return (written if is_followable else os.path.relpath(real, link.parent)).replace(os.sep, "/")

    def _read_ignores(self) -> None:
        self.ignores, self.trouble = lambda path: True, ""
        self.private, self.links_outside = set(), set()
        self.tree.suspect("", deep=True)
        if self.layout.broad:
            self.trouble = (
                f"No file of {self.layout.root} enters this kernel, as that is a home or system folder: "
                "put the notebook and its data in a folder of their own."
            )
            return
        try:
            self.ignores = rules.read_ignores(self.layout.root)
        except RequestRefused as error:
            self.trouble = str(error)
