"""Keeps an output folder with its notebook, when that is renamed or moved, or another takes its name."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from zeish_kernel.base.file_identity import UNTITLED, identity
from zeish_kernel.workspace import beneath
from zeish_kernel.workspace.layout import Layout, join, within
from zeish_kernel.workspace.ledger import Ledger, Written
from zeish_kernel.workspace.output_folder import OutputFolder
from zeish_kernel.workspace.tree import version_of


class Renames:
    """The ledger says whose a folder is: its path with a slash after it has the notebook's identity as its version."""

    def __init__(self, notebook: Path, ledger: Ledger, notebooks: Callable[[], Iterable[Path]]) -> None:
        """`notebooks` lists the project's."""
        self._path = notebook.parent.resolve() / notebook.name
        self._identity = identity(self._path)
        self._ledger = ledger
        self._notebooks = notebooks

    def follow(self, layout: Layout) -> Layout:
        """The layout as it is now, with this notebook's outputs in its folder and no other's."""
        if identity(self._path) != self._identity:
            if found := self._find(self._identity):
                self._path, layout = found, layout.for_notebook(found)
            elif self._path.exists() and not (self._identity and UNTITLED.fullmatch(self._path.name)):
                self._identity = identity(self._path)  # git and some editors save by replacing the file
            else:
                return self._folder_of(layout, self._identity) or layout
        if not self._identity or self._holder(layout) == self._identity:
            return layout
        if (mine := self._folder_of(layout, self._identity)) and not os.path.lexists(layout.root / mine.out):
            self._follow_folder(mine, layout.folder)
            if self._holder(layout) == self._identity:
                return layout
        mine, holder = self._folder_of(layout, self._identity), self._holder(layout)
        theirs = self._find(holder)
        if theirs and layout.for_notebook(theirs) == layout:
            theirs = None
        if mine or theirs or (holder and UNTITLED.fullmatch(self._path.name)):
            self._vacate(layout, layout.for_notebook(theirs) if theirs else None)
        if mine:
            self._move(mine, layout)
        self._ledger.note(f"{layout.out}/", Written(self._identity, True, layout.out))
        return layout

    def _find(self, wanted: str | None) -> Path | None:
        if not wanted:
            return None
        candidates = itertools.chain(self._path.parent.glob("*.ipynb"), self._notebooks())
        return next((path for path in candidates if identity(path) == wanted), None)

    def _holder(self, layout: Layout) -> str | None:
        claim = self._ledger.get(f"{layout.out}/")
        return claim.version if claim else None

    def _folder_of(self, layout: Layout, notebook: str | None) -> Layout | None:
        claims = (row for source, row in self._ledger.rows().items() if source.endswith("/"))
        return next((layout.of_owner(row.owner) for row in claims if row.version == notebook), None)

    def _follow_folder(self, old: Layout, folder: str) -> None:
        """The user has moved the notebook's whole folder, with the outputs of every notebook in it."""

        def now(path: str) -> str:
            if not within(path, old.folder) or os.path.lexists(old.root / path):
                return path
            moved = join(folder, path[len(old.folder) :].lstrip("/"))
            return moved if os.path.lexists(old.root / moved) else path

        for source, row in self._ledger.rows().items():
            if (moved := (now(source), now(row.owner))) == (source, row.owner):
                continue
            self._ledger.note(source, None)
            self._ledger.note(moved[0], row._replace(owner=moved[1]))
            if not within(moved[0], moved[1]):
                OutputFolder(old.of_owner(moved[1]), self._ledger).relink(moved[0])

    def _is_vacant(self, layout: Layout) -> bool:
        return not self._holder(layout) and not os.path.lexists(layout.root / layout.out)

    def _vacate(self, layout: Layout, rightful: Layout | None) -> None:
        """Move what is there to its own notebook's name, or else to a free one."""
        spare = (replace(layout, name=f"{layout.name}.earlier-{number}") for number in itertools.count(1))
        to = next(filter(self._is_vacant, itertools.chain(filter(None, [rightful]), spare)))
        self._move(layout, to, shared=to == rightful)

    def _move(self, old: Layout, new: Layout, *, shared: bool = True) -> None:
        """Unless they stay `shared`, no other notebook gets these outputs any more."""
        rows = self._ledger.rows(old.out)
        in_place = [source for source in rows if not within(source, old.out)]
        linked = [path for path in in_place if OutputFolder(old, self._ledger).unlink(path)]
        try:
            moved = _move_files(old, new)
        except OSError:
            for path in linked:
                OutputFolder(old, self._ledger).link(path)
            raise
        for path in linked:
            OutputFolder(new, self._ledger).link(path)
        if any(row.shared for row in rows.values()):
            OutputFolder(new, self._ledger).ignore_in_git()
        for source, row in rows.items():
            row = row._replace(owner=new.out, shared=shared and row.shared)
            if within(source, old.out):
                self._ledger.note(source, None)
                to, was, now = moved.get(source, (new.out + source[len(old.out) :], "", ""))
                source, row = to, row._replace(version=now) if row.version == was else row
            self._ledger.note(source, row)


def _move_files(old: Layout, new: Layout) -> dict[str, tuple[str, str, str]]:
    """In another folder a place has another name. Returns the files so renamed: new source, old version and new."""
    root, moved = old.root, {}
    if not (top := beneath.status(root, old.out)) or beneath.is_link(top):
        return {}
    beneath.move(root, old.out, new.out)
    if old.folder == new.folder:
        return {}
    names = ["/".join(path.relative_to(root / new.out).parts) for path in (root / new.out).rglob("*")]
    for name in sorted(names, key=len, reverse=True):
        source, place = f"{new.out}/{name}", old.place_of(name)
        with contextlib.suppress(OSError):
            if (root / source).is_dir():
                (root / source).rmdir()
            elif place and not name.startswith(".") and not beneath.status(root, to := new.source_of(place)):
                before = beneath.status(root, source)
                beneath.move(root, source, to)
                if before and (after := beneath.status(root, to)):
                    moved[f"{old.out}/{name}"] = to, version_of(before), version_of(after)
    return moved
