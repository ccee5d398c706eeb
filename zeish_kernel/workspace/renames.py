"""Keeps an output folder with its notebook, when that is renamed or moved, or another takes its name."""

from __future__ import annotations

import itertools
import json
import os
from dataclasses import replace
from pathlib import Path

from zeish_kernel.base.file_identity import UNTITLED, identity
from zeish_kernel.workspace import beneath, earlier
from zeish_kernel.workspace.entries import stamp_of
from zeish_kernel.workspace.landing import Landing
from zeish_kernel.workspace.layout import Layout
from zeish_kernel.workspace.project import CLAIM, Claim, Project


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
                self._vacate(layout, layout.for_notebook(theirs) if theirs else None, holder)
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

    def _vacate(self, layout: Layout, rightful: Layout | None, holder: str) -> None:
        """Move what is there to its own notebook's name, or else to a free one, where no kernel gets it."""
        spare = (replace(layout, name=f"{layout.name}.earlier-{number}") for number in itertools.count(1))
        names = itertools.chain(filter(None, [rightful]), spare)
        self._move(layout, to := next(to for to in names if not os.path.lexists(layout.root / to.out)))
        if to != rightful:
            write_claim(layout.root, to.out, Claim(holder, shared=False))

    def _move(self, old: Layout, new: Layout) -> None:
        """In another folder a place has another name."""
        project, root = self._project, old.root
        held = [
            entry for entry in project.own.values() if entry.by == old.out and entry.place and entry.is_file
        ]
        beneath.move(root, old.out, new.out)
        project.tree.suspect("", deep=True)
        project.layout, mine = new, project.layout
        Landing(project).fence()
        project.layout = mine
        for entry in held:
            source, to = new.out + entry.source[len(old.out) :], new.source_of(entry.place)
            if not beneath.status(root, to):
                beneath.move(root, source, to)
                earlier.remove(project, source)
                project.ledger.learn([entry._replace(stamp=stamp_of(os.lstat(root / to)))], [entry.stamp])
