"""One session's workspace, across the machines that it runs on."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from zeish_kernel.errors import RequestRefused
from zeish_kernel.workspace.layout import Layout, join
from zeish_kernel.workspace.parties import Guest, User

if TYPE_CHECKING:
    from zeish_kernel.workspace.data_folders import DataFolders
    from zeish_kernel.workspace.file_sync import FileSync

Say = Callable[[str], None]
"""Shows a line in the running cell."""


class Workspace:
    """With `workspace=none` and no data folders it does nothing, and imports nothing that would."""

    def __init__(self, user: User) -> None:
        self._user = user
        self._born = time.time_ns()
        self._sync: FileSync | None = None

    @cached_property
    def _layout(self) -> Layout | None:
        return None if self._user.settings.workspace == "none" else Layout.of(self._user)

    @cached_property
    def _data(self) -> DataFolders | None:
        if not self._user.settings.data_folders:
            return None
        from zeish_kernel.workspace.data_folders import DataFolders

        return DataFolders(self._user)

    def check(self) -> bool:
        """Whether its root is still where it was first found. Raises if the settings name none that can be used."""
        if self._data and not self._data.is_current():
            return False
        return not self._layout or self._layout == Layout.of(self._user)

    @property
    def in_use(self) -> bool:
        return self._layout is not None

    def wake_args(self, reason: str) -> dict[str, Any]:
        """What to add to the guest's `wake` call. `reason` is `new`, `restore` or `clone`."""
        layout = self._layout
        args: dict[str, Any] = {"workspace": True} if layout else {}
        if self._data:
            args["data_folders"] = list(self._data.mounts)
        if reason == "new":
            args["cwd"] = join(layout.guest_root, layout.folder) if layout else "/home/user"
        return args

    async def attach(self, machine: Guest, reason: str) -> None:
        """A machine has woken: the kernel's own, or a clone."""
        if self._data:
            self._data.attach(machine)
        if self._layout:
            from zeish_kernel.workspace.file_sync import FileSync

            self._sync = self._sync or FileSync(self._user, self._layout, self._born)
            await self._sync.attach(machine, reason)

    async def restored(self, machine: Guest, say: Say) -> None:
        """A machine that was attached for a restore has become the session's."""
        if self._sync:
            await self._sync.restored(machine, say)

    async def before_cell(self, machine: Guest, cell: object, say: Say) -> None:
        """It is cancelled if the user interrupts. From now until `cell_ended`, no file comes out unasked."""
        if self._sync:
            await self._sync.before_cell(machine, cell, say)

    def cell_ended(self, cell: object) -> None:
        if self._sync:
            self._sync.cell_ended(cell)

    async def after_cell(self, machine: Guest, say: Say, *, no_files: bool = False) -> None:
        """The cell's reply waits for this. It is cancelled if the user interrupts.

        With `no_files` the guest has said already that there are no changes.
        """
        if self._sync:
            await self._sync.after_cell(machine, say, no_files=no_files)

    async def complete(self, machine: Guest) -> None:
        """Send all that is still to come, for clones that will run where this host can't serve them."""
        if self._sync:
            await self._sync.complete(machine)

    async def collect(self, clone: Guest, globs: list[str], index: int, say: Say) -> None:
        await self._needed_by("--collect").collect(clone, globs, index, say)

    async def written(self, clone: Guest) -> list[str]:
        """The first few paths that a clone has written in the workspace."""
        return await self._sync.written(clone) if self._sync else []

    async def upload(self, machine: Guest, path: str, say: Say) -> str:
        """Returns a sentence on what was done."""
        return await self._needed_by("%upload").upload(machine, path, say)

    async def download(self, machine: Guest, path: str, say: Say) -> str:
        return await self._needed_by("%download").download(machine, path, say)

    def _needed_by(self, what: str) -> FileSync:
        if not self._sync:
            raise RequestRefused(f"{what} needs a workspace", "set `workspace` to add")
        return self._sync

    def describe(self) -> str:
        data = f"; data folders: {', '.join(self._data.mounts) or 'none'}" if self._data else ""
        if not (layout := self._sync.layout if self._sync else self._layout):
            return f"none{data}"
        source = "nothing from a home or system folder" if layout.broad else layout.root
        return f"{self._user.settings.workspace}: {source}, with outputs in {layout.out}/{data}"

    async def close(self) -> None:
        if self._sync:
            await self._sync.close()
