"""Follows a project and its data folders through one step at a time, for the cache."""

from __future__ import annotations

import asyncio
from dataclasses import asdict
from typing import Any

from zeish_kernel.base.fields import Answer
from zeish_kernel.workspace import inputs
from zeish_kernel.workspace.data_folders import DataFolders
from zeish_kernel.workspace.entries import version_of
from zeish_kernel.workspace.host_tree import HostTree
from zeish_kernel.workspace.inputs import Inputs, Listing
from zeish_kernel.workspace.rules import shown

Json = dict[str, Any]


class InputWatch:
    def __init__(self, host: HostTree | None, data: DataFolders | None, notebook: str) -> None:
        """`notebook` is its path in the project."""
        self._host, self._data, self._notebook = host, data, notebook
        self._before = Listing(host.project.layout.guest_root if host else "", {})
        self._changed: set[str] | None = None
        """Since the step began."""

    def _changes(self, *, forget: bool) -> dict[str, tuple[str, bool]]:
        """Each one's version now, and whether this notebook may have given it that."""
        if not self._host:
            return {}
        with self._host.current() as project:
            if self._changed is None:
                project.followers.append(changed := set(project.view))
                self._changed = changed
            entries = {path: project.view.get(path) for path in self._changed}
            if forget:
                self._changed.clear()
        return {
            path: (version_of(entry), not entry or entry.by == project.layout.out)
            for path, entry in entries.items()
            if version_of(entry) != self._before[path]
        }

    async def begin(self) -> None:
        """Before the host's last changes go in, so that a cell sees no version that is older than these."""

        def catch_up() -> None:
            self._before.update({path: version for path, (version, _) in self._changes(forget=True).items()})

        await asyncio.to_thread(catch_up)
        if self._data:
            self._data.answered = {}

    async def gather(self, lookups: Json, unsettled: set[str]) -> Json:
        """`unsettled` are the paths at which the machine doesn't have the host's version."""
        told = Answer(lookups)
        rows = told.each("paths", list) if lookups.get("paths") is not None else None
        paths = None if rows is None else [(str(row[0]), str(row[-1])) for row in rows if row]

        def gather() -> Inputs:
            names = None if paths is None else {name for _, path in paths for name in path.split("/")}
            wrote = {
                path: version
                for path, (version, is_ours) in self._changes(forget=False).items()
                if is_ours and (names is None or "." in version or path.rpartition("/")[2] in names)
            }
            return inputs.gather(self._before, paths, told.each("folders", str), wrote, self._notebook)

        found = await asyncio.to_thread(gather)
        found.seen |= dict.fromkeys(unsettled & found.seen.keys(), "?")
        return {"project": asdict(found), "data": dict(self._data.answered or {}) if self._data else {}}

    async def verdicts(self, steps: list[Json]) -> list[str]:
        """As `inputs.verdicts` gives them."""

        def judge() -> list[str]:
            now = Listing(self._before.root, {})
            if self._host:
                with self._host.current() as project:
                    now.update({path: entry.version for path, entry in project.view.items()})
            found = inputs.verdicts(
                [Inputs(**step.get("project", {})) for step in steps], now, self._notebook
            )
            for at, step in enumerate(steps):
                if path := self._data and self._data.first_changed(step.get("data", {})):
                    found[at:] = [f"{path} has changed"] * len(found[at:])
                    break
            return list(map(shown, found))

        return await asyncio.to_thread(judge)
