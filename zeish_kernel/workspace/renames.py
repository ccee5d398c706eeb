"""When the user renames things, keeps an output folder with its notebook, and held changes with their folder."""

from __future__ import annotations

import itertools
import json
import os
from dataclasses import replace
from pathlib import Path

from zeish_guest.workspace.tree import name_of, renamed
from zeish_kernel.base.file_identity import UNTITLED, identity
from zeish_kernel.workspace import beneath, earlier
from zeish_kernel.workspace.entries import Entry, stamp_of
from zeish_kernel.workspace.landing import Landing
from zeish_kernel.workspace.layout import OUT, Layout
from zeish_kernel.workspace.project import CLAIM, Claim, Project, write_marker


def write_claim(root: Path, out: str, claim: Claim) -> None:
    beneath.write(root, f"{out}/{CLAIM}", json.dumps(claim).encode())


class Renames:
    def __init__(self, project: Project, notebook: Path | None) -> None:
        self._project = project
        self._path = notebook and notebook.parent.resolve() / notebook.name
        self._identity = identity(self._path) if self._path else None

    def claim(self) -> None:
        """Before something is held."""
        project = self._project
        claim = Claim(self._identity or "", project.settings.workspace != "copy" and not project.trouble)
        if project.claims.get(project.layout.out) != claim:
            write_claim(project.layout.root, project.layout.out, claim)

    def follow(self) -> set[str]:
        """Give this notebook its own folder, and no other's. Returns the paths that this changes."""
        project, layout = self._project, self._project.layout
        if not self._path:
            return set()
        if identity(self._path) != self._identity:
            if found := self._find(self._identity):
                self._path, layout = found, layout.for_notebook(found)
            elif self._path.exists() and not (self._identity and UNTITLED.fullmatch(self._path.name)):
                self._identity = identity(self._path)  # git and some editors save by replacing the file
        mine = next((out for out, claim in project.claims.items() if claim.notebook == self._identity), None)
        holder = project.claims.get(layout.out, Claim()).notebook
        if self._identity != identity(
            self._path
        ):  # another has its name, and it isn't listed under its new one
            layout = layout.of_owner(mine) if mine else layout
        elif self._identity and holder != self._identity and (holder or mine):
            theirs = self._find(holder)
            if holder and (mine or theirs or UNTITLED.fullmatch(self._path.name)):
                self._vacate(layout, layout.for_notebook(theirs) if theirs else None)
            elif holder:
                write_claim(
                    layout.root, layout.out, project.claims[layout.out]._replace(notebook=self._identity)
                )
            if mine and not os.path.lexists(layout.root / layout.out):
                self._move(layout.of_owner(mine), layout)
        elif layout == project.layout:
            return set()
        project.layout = layout
        return project.refresh(everything=True)

    def _find(self, wanted: str | None) -> Path | None:
        if not wanted or not self._path:
            return None
        listed = (self._project.layout.root / path for path in self._project.own if path.endswith(".ipynb"))
        candidates = itertools.chain(self._path.parent.glob("*.ipynb"), listed)
        return next((path for path in candidates if identity(path) == wanted), None)

    def _vacate(self, layout: Layout, rightful: Layout | None) -> None:
        """Move what is there to its own notebook's name, or else to a free one."""
        spare = (replace(layout, name=f"{layout.name}.earlier-{number}") for number in itertools.count(1))
        names = itertools.chain(filter(None, [rightful]), spare)
        self._move(layout, next(to for to in names if not os.path.lexists(layout.root / to.out)))

    def _move(self, old: Layout, new: Layout) -> None:
        """In another folder a place has another name."""
        project = self._project
        held = [entry for entry in project.own.values() if entry.by == old.out and entry.place]
        beneath.move(old.root, old.out, new.out)
        project.ledger.move_kept(old.out, new.out)
        project.layout, mine = new, project.layout
        Landing(project).fence()
        project.layout = mine
        self._put([e._replace(by=new.out, source=new.out + e.source[len(old.out) :]) for e in held])

    def follow_folders(self) -> set[str]:
        """Returns the paths that this changes."""
        project, held = self._project, []
        moved, project.moved = project.moved, {}
        if not moved:
            return set()
        back = {new: old for old, new in moved.items()}
        for old, new in moved.items():
            if name_of(old) == OUT:
                project.ledger.move_kept(old, new)
        for entry in (entry for entries in project.layers.values() for entry in entries.values()):
            owner, was = (project.layout.of_owner(out) for out in (entry.by, renamed(entry.by, back)))
            # A place that is named from the root may lie in the notebook's folder by now.
            is_usual = entry.source in (owner.source_of(entry.place), owner.marker_of(entry.place))
            old = (is_usual and was.place_of(owner.output_of(entry.place))) or entry.place
            if (place := renamed(old, moved)) != entry.place:
                held.append(entry._replace(place=place))
        if not held:
            return set()
        self._put(held)
        return project.refresh()

    def _put(self, held: list[Entry]) -> None:
        """Move each to where its notebook's output folder has its place, unless one that stays is there."""
        project, root, moves = self._project, self._project.layout.root, {}
        project.tree.suspect("", deep=True)
        for entry in held:
            owner = project.layout.of_owner(entry.by)
            if (to := (owner.source_of if entry.is_file else owner.marker_of)(entry.place)) != entry.source:
                moves[entry.source] = entry, to
        places = {to for _, to in moves.values()}
        moves = {
            source: move
            for source, move in moves.items()
            if move[1] in moves or not beneath.status(root, move[1])
        }
        for source in places & moves.keys():
            beneath.move(root, source, aside := f"{source}.moving")
            moves[aside] = moves.pop(source)
        for source, (entry, to) in moves.items():
            if beneath.status(root, to):
                continue
            if entry.is_file:
                beneath.move(root, source, to)
                project.ledger.learn([entry._replace(stamp=stamp_of(os.lstat(root / to)))], [entry.stamp])
            else:
                write_marker(project.layout.of_owner(entry.by), entry)
            earlier.remove(project, source)
