"""What the host has for a guest: the user's files, with the notebook's outputs laid over them."""

from __future__ import annotations

import asyncio
import os

from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.errors import RequestRefused
from zeish_kernel.runtime import Runtime
from zeish_kernel.workspace import rules
from zeish_kernel.workspace.layout import OUT, Layout, ancestors, parent, within
from zeish_kernel.workspace.ledger import Ledger
from zeish_kernel.workspace.tree import Entry, Tree, version_of


class HostFiles:
    """One for each kernel. Its tables are by the guest's path, and are replaced whole by `refresh`."""

    def __init__(self, runtime: Runtime, layout: Layout) -> None:
        self.layout = layout
        self.limit = runtime.settings.workspace_limit
        self.quota = runtime.settings.workspace_quota
        self.in_place = runtime.settings.workspace == "sync"
        self.ledger = Ledger(runtime.home, layout.root / layout.out)
        self.own = Tree(layout.root, "", self._excludes, layout.folder)
        self.out = Tree(layout.root, layout.out, lambda path: False)
        self.outputs: dict[str, Entry] = {}
        self.folders: set[str] = set()
        self.bare_folders: set[str] = set()
        """Those that a machine gets even if it gets no file in them."""
        self.left_out: set[str] = set()
        self.generation = 0
        """Rises whenever the tables change."""
        self.trouble = ""
        """Why none of the user's files are on offer."""
        store = os.path.relpath(runtime.home.path.resolve(), layout.root)
        self._never = {f"{layout.out}/", f"{store}/"}
        self._ignores: rules.Ignores = lambda path: True
        self._ignores_version: str | None = None
        self._lock = asyncio.Lock()

    def _excludes(self, path: str) -> bool:
        return path in self._never or self._ignores(path)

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

    def _ignore_file(self) -> str:
        try:
            return version_of(os.stat(self.layout.root / rules.IGNORE_FILE))
        except OSError:
            return ""

    async def refresh(self) -> None:
        async with self._lock:
            if self._ignore_file() != self._ignores_version or self.own.is_stale() or self.out.is_stale():
                await to_the_end(asyncio.to_thread(self._refresh))

    def _refresh(self) -> None:
        if differs := (version := self._ignore_file()) != self._ignores_version:
            self._ignores_version = version
            self._read_ignores()
        if not differs | self.own.refresh() | self.out.refresh():
            return
        places = ((self.layout.place_of(name), entry) for name, entry in self.out.files.items())
        self.outputs = {path: entry for path, entry in places if path}
        self.left_out = self._past_limit()
        empty = (path for path, listing in self.own.folders.items() if not any(listing))
        kept = (f"{path}/" for path in (*empty, self.layout.folder) if os.path.basename(path) != OUT)
        self.bare_folders = ancestors((*kept, *self.left_out))
        self.folders = self.bare_folders | ancestors((*self.own.files, *self.outputs))
        self.generation += 1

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
        sizes = [(entry.size, path) for path, entry in (self.own.files | self.outputs).items()]
        excess, left_out = sum(size for size, _ in sizes) - self.limit, set()
        if excess > 0:
            sizes.sort()
        while excess > 0:
            size, path = sizes.pop()
            excess -= size
            left_out.add(path)
        return left_out

    async def close(self) -> None:
        async with self._lock:
            self.own.close()
            self.out.close()
