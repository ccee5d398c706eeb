"""What the host has for a guest: the user's files, with the notebook's outputs laid over them."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator
from pathlib import Path

from zeish_kernel.base.tasks import log, to_the_end
from zeish_kernel.errors import RequestRefused
from zeish_kernel.workspace import rules
from zeish_kernel.workspace.data_folders import DataFolders
from zeish_kernel.workspace.layout import EARLIER, OUT, Layout, ancestors, parent, within
from zeish_kernel.workspace.ledger import Ledger
from zeish_kernel.workspace.output_folder import OutputFolder
from zeish_kernel.workspace.parties import User
from zeish_kernel.workspace.renames import Renames
from zeish_kernel.workspace.tree import Entry, Tree, version_of

_BY_PLACE = "//"


def named_by(token: str) -> str:
    """The path in what `HostFiles.token` gave."""
    return token[2:].partition("/")[2] if token.startswith(_BY_PLACE) else token


class HostFiles:
    """One for each kernel. Its tables are by the guest's path, and are replaced whole by `refresh`."""

    def __init__(self, user: User, layout: Layout) -> None:
        self.layout = layout
        """It follows the notebook through a rename."""
        self.limit = user.settings.workspace_limit
        self.quota = user.settings.workspace_quota
        self.mode = user.settings.workspace
        self.ledger = Ledger(user.home, layout.root, layout.out)
        data = DataFolders(user)
        self.own = Tree(layout.root, "", self._excludes, layout.folder, data.guest_path)
        self.out = Tree(layout.root, layout.out, lambda path: False)
        self.outputs: dict[str, Entry] = {}
        """Those that lie in output folders: this notebook's, and under `add` the newer ones of the others."""
        self.folders: set[str] = set()
        self.bare_folders: set[str] = set()
        """Those that a machine gets even if it gets no file in them."""
        self.left_out: set[str] = set()
        self.promised: dict[str, str] = {}
        """The version of each output that a machine was last given as a placeholder."""
        self.held: dict[str, str] = {}
        """Those of them that have been replaced since, and are held for the snapshots that lack their content."""
        self.generation = 0
        """Rises whenever the tables change."""
        self.trouble = ""
        """Why none of the user's files are on offer."""
        elsewhere = (
            folder for folder in (user.home.path.resolve(), *data.real) if folder.is_relative_to(layout.root)
        )
        self._never = {f"{folder.relative_to(layout.root).as_posix()}/" for folder in elsewhere}
        self._renames = user.notebook and Renames(user.notebook, self.ledger, self._notebooks)
        self._ignores: rules.Ignores = lambda path: True
        self._ignores_version: str | None = None
        self._lock = asyncio.Lock()

    def _excludes(self, path: str) -> bool:
        if path.endswith("/") and (path in self._never or path == f"{self.layout.out}/"):
            return True
        return (path.endswith(f"/{EARLIER}/") and path.split("/")[-4:-3] == [OUT]) or self._ignores(path)

    def _notebooks(self) -> Iterator[Path]:
        return (self.layout.root / path for path in self.own.files if path.endswith(".ipynb"))

    def admits(self, path: str) -> bool:
        """Whether a file at this path, were there one, would be on offer."""
        if self.trouble or self._excludes(path):
            return False
        while (path := parent(path)) not in self.own.folders:
            hidden = rules.is_concealed(os.path.basename(path)) or self._excludes(f"{path}/")
            if not path or hidden or os.path.lexists(self.layout.root / path):
                return False
        return True

    def source(self, path: str) -> Entry | None:
        """The file on offer that lies at this path of the host's."""
        if within(path, self.layout.out):
            return self.out.files.get(path.removeprefix(f"{self.layout.out}/"))
        return self.own.files.get(path)

    def token(self, path: str, entry: Entry) -> str:
        """What a guest asks for a placeholder's content by. An output may have moved by then, or been replaced."""
        is_output = entry.source != path or self.ledger.find(path, entry.version)
        return f"{_BY_PLACE}{entry.version}/{path}" if is_output else entry.source

    def redeem(self, token: str) -> tuple[Entry | None, bool]:
        """The file on offer for a guest's token, and whether that is an output's later version."""
        if not token.startswith(_BY_PLACE):
            return self.source(token), False
        version, _, path = token[2:].partition("/")
        if self.held.get(path) == version:
            return Entry(OutputFolder(self.layout, self.ledger).held(path), 0, 0, version), False
        entries = filter(None, (self.outputs.get(path), self.own.files.get(path)))
        entry = max(entries, key=lambda entry: (entry.version == version, entry.mtime), default=None)
        return entry, bool(entry and entry.version.split(".")[:2] != version.split(".")[:2])

    def _ignore_file(self) -> str:
        try:
            return version_of(os.stat(self.layout.root / rules.IGNORE_FILE))
        except OSError:
            return ""

    async def refresh(self) -> None:
        async with self._lock:
            stale = self.own.is_stale() or self.out.is_stale() or self.ledger.is_stale()
            if stale or self._ignore_file() != self._ignores_version:
                await to_the_end(asyncio.to_thread(self._refresh))

    def _refresh(self) -> None:
        if differs := (version := self._ignore_file()) != self._ignores_version:
            self._ignores_version = version
            self._read_ignores()
        if not differs | self.ledger.refresh() | self.own.refresh() | self._follow() | self.out.refresh():
            return
        places = ((self.layout.place_of(name), entry) for name, entry in self.out.files.items())
        outputs = {path: entry for path, entry in places if path}
        if self.mode == "add":
            self._add_others(outputs)
        self.outputs = outputs
        self.left_out = self._past_limit()
        empty = (path for path, listing in self.own.folders.items() if not any(listing))
        kept = (f"{path}/" for path in (*empty, self.layout.folder) if os.path.basename(path) != OUT)
        self.bare_folders = ancestors((*kept, *self.left_out))
        self.folders = self.bare_folders | ancestors((*self.own.files, *self.outputs))
        self.generation += 1

    def _follow(self) -> bool:
        """Returns whether the output folder has moved."""
        try:
            layout = self._renames.follow(self.layout) if self._renames else self.layout
        except OSError as error:
            log.warning("The outputs in %s couldn't follow their notebook: %s", self.layout.out, error)
            return False
        if moved := layout != self.layout:
            self.out.close()
            self.layout, self.ledger.owner = layout, layout.out
            self.out = Tree(layout.root, layout.out, lambda path: False)
            self.own.distrust()
        return self.own.refresh() | moved

    def _add_others(self, outputs: dict[str, Entry]) -> None:
        """Lay in what the project's other notebooks wrote, where that is the newest. Drop links that lead nowhere."""
        for source, written in self.ledger.rows().items():
            if not written.shared:
                continue
            entry, theirs = self.own.files.get(source), self.layout.of_owner(written.owner)
            if not within(source, written.owner):
                if not entry and not os.path.lexists(self.layout.root / source):
                    OutputFolder(theirs, self.ledger).unlink(source)
            elif entry and not entry.target and (path := theirs.place_of_source(source)):
                rivals = filter(None, (outputs.get(path), self.own.files.get(path)))
                if all(entry.mtime >= rival.mtime for rival in rivals):
                    outputs[path] = entry

    def _read_ignores(self) -> None:
        self._ignores, self.trouble = lambda path: True, ""
        self.own.distrust()
        if self.layout.broad:
            self.trouble = (
                f"No file of {self.layout.root} enters this kernel, as that is a home or system folder: "
                "put the notebook and its data in a folder of their own."
            )
            return
        try:
            self._ignores = rules.read_ignores(self.layout.root)
        except RequestRefused as error:
            self.trouble = str(error)

    def _past_limit(self) -> set[str]:
        """The largest go first, so that one huge file doesn't cost the code beside it."""
        files = self.own.files | self.outputs
        # Another notebook's output is on offer at two paths.
        sizes = list({(entry.size, entry.source) for entry in files.values()})
        excess, left_out = sum(size for size, _ in sizes) - self.limit, set()
        if excess <= 0:
            return set()
        sizes.sort()
        while excess > 0:
            size, source = sizes.pop()
            excess -= size
            left_out.add(source)
        return {path for path, entry in files.items() if entry.source in left_out}

    async def close(self) -> None:
        if self.generation:
            await self.refresh()  # the notebook may have been renamed since its last cell
        async with self._lock:
            if self.mode == "add":
                await asyncio.to_thread(OutputFolder(self.layout, self.ledger).drop_held)
            self.own.close()
            self.out.close()
