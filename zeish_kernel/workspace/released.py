"""Takes in what releases before 0.2.0 recorded: their ledgers, and the base that their snapshots hold."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import stat
from pathlib import Path
from typing import Any

from zeish_guest.workspace.tree import within
from zeish_kernel.base.file_identity import identity
from zeish_kernel.base.home import Home
from zeish_kernel.workspace import beneath, earlier, rules
from zeish_kernel.workspace.entries import Entry, stamp_of, version_of
from zeish_kernel.workspace.ledger import file_for
from zeish_kernel.workspace.project import Claim, Project
from zeish_kernel.workspace.renames import write_claim


def _rows(path: Path, *missing: object) -> dict[str, list[Any]]:
    """A line has a source, then its version, whether a guest created it, its output folder and whether it is shared."""
    rows = {}
    with contextlib.suppress(OSError):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # empty, or cut short by a crash
                source, *facts = json.loads(line)
                rows[source] = facts and [*facts, *missing, False][:4]
    return {source: facts for source, facts in rows.items() if facts}


def take_in(home: Home, project: Project) -> None:
    """Version 1 had a ledger for each notebook, and version 2 one for each root. Only their links are deleted."""
    layout, root = project.layout, project.layout.root
    first, second = file_for(home, root / layout.out, "1.jsonl"), file_for(home, root, "2.jsonl")
    with contextlib.suppress(OSError, ValueError):  # the root may have been moved
        second = second.with_name(file_for(home, identity(root) or "", "2.last").read_text())
    rows = _rows(first, layout.out) | _rows(second)
    for source, (version, created, out, _) in rows.items():
        with contextlib.suppress(OSError):
            is_held, link = within(source, out), layout.of_owner(out).source_of(source)
            target = not is_held and os.path.islink(root / link) and os.readlink(root / link)
            if target == posixpath.relpath(f"/{source}", posixpath.dirname(f"/{link}")):
                earlier.remove(project, link)
            status = beneath.status(root, source.rstrip("/"))
            if (
                status
                and stat.S_ISREG(status.st_mode)
                and (stamp := stamp_of(status)).startswith(f"{version}.")
            ):
                project.ledger.learn(
                    [Entry(status.st_mode, version=version, by=out, made=created, stamp=stamp)]
                )
                if place := layout.of_owner(out).place_of(source[len(out) + 1 :]) if is_held else source:
                    project.ledger.wrote(out, 0, 0, [(place, "", version)])
    shared = {facts[2] for facts in rows.values() if facts[3]}
    for out in {facts[2] for facts in rows.values()}:
        with contextlib.suppress(OSError):
            if beneath.status(root, out):
                write_claim(root, out, Claim(rows.get(f"{out}/", [""])[0], out in shared))
    for path in (first, second):
        path.unlink(missing_ok=True)


def upgraded(base: dict[str, str], project: Project) -> tuple[dict[str, str], dict[str, str]]:
    """Their base had the user's version and the output's. Returns one for each, and the outputs that the host lacks."""
    versions, lacking = {}, {}
    for path, both in base.items():
        own, old, out = both.partition("|")
        if old and both[0] != "l" and not rules.objection(path):
            now = version_of(project.view.get(path))
            if out and not now:
                lacking[path] = ""
            else:
                is_now = any(f"{now}.".startswith(f"{one}.") for one in (own, out) if one)
                versions[path] = now if is_now else out or own
    return versions, lacking
