"""One session's workspace, across the machines that it runs on."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from zeish_kernel.errors import RequestRefused
from zeish_kernel.runtime import Runtime
from zeish_kernel.workspace.layout import Layout, join

if TYPE_CHECKING:
    from zeish_kernel.machine.machine import Machine
    from zeish_kernel.workspace.file_sync import FileSync

Say = Callable[[str], None]
"""Shows a line in the running cell."""


class Workspace:
    """With `workspace=none` it does nothing, and imports nothing that would."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._born = time.time_ns()
        self._sync: FileSync | None = None

    @cached_property
    def _layout(self) -> Layout | None:
        return None if self._runtime.settings.workspace == "none" else Layout.of(self._runtime)

    def check(self) -> bool:
        """Whether its root is still where it was first found. Raises if the settings name none that can be used."""
        return not self._layout or self._layout == Layout.of(self._runtime)

    @property
    def in_use(self) -> bool:
        return self._layout is not None

    def wake_args(self, reason: str) -> dict[str, Any]:
        """What to add to the guest's `wake` call. `reason` is `new`, `restore` or `clone`."""
        layout = self._layout
        args: dict[str, Any] = {"workspace": True} if layout else {}
        if reason == "new":
            args["cwd"] = join(layout.guest_root, layout.folder) if layout else "/home/user"
        return args

    async def attach(self, machine: Machine, reason: str) -> None:
        """A machine has woken: the kernel's own, or a clone."""
        if self._layout:
            from zeish_kernel.workspace.file_sync import FileSync

            self._sync = self._sync or FileSync(self._runtime, self._layout, self._born)
            await self._sync.attach(machine, reason)

    async def before_cell(self, machine: Machine, cell: object, say: Say) -> None:
        """It is cancelled if the user interrupts. From now until `cell_ended`, no file comes out unasked."""
        if self._sync:
            await self._sync.before_cell(machine, cell, say)

    def cell_ended(self, cell: object) -> None:
        if self._sync:
            self._sync.cell_ended(cell)

    async def after_cell(self, machine: Machine, say: Say, *, no_files: bool = False) -> None:
        """The cell's reply waits for this. It is cancelled if the user interrupts.

        With `no_files` the guest has said already that there are no changes.
        """
        if self._sync:
            await self._sync.after_cell(machine, say, no_files=no_files)

    async def complete(self, machine: Machine) -> None:
        """Send all that is still to come, for clones that will run where this host can't serve them."""
        if self._sync:
            await self._sync.complete(machine)

    async def collect(self, clone: Machine, globs: list[str], index: int, say: Say) -> None:
        await self._needed_by("--collect").collect(clone, globs, index, say)

    async def upload(self, machine: Machine, path: str, say: Say) -> str:
        """Returns a sentence on what was done."""
        return await self._needed_by("%upload").upload(machine, path, say)

    async def download(self, machine: Machine, path: str, say: Say) -> str:
        return await self._needed_by("%download").download(machine, path, say)

    def _needed_by(self, what: str) -> FileSync:
        if not self._sync:
            raise RequestRefused(f"{what} needs a workspace", "set `workspace` to copy or sync")
        return self._sync

    def describe(self) -> str:
        if not (layout := self._layout):
            return "none"
        source = "nothing from a home or system folder" if layout.broad else layout.root
        return f"{self._runtime.settings.workspace}: {source}, with outputs in {layout.out}/"

    async def close(self) -> None:
        if self._sync:
            await self._sync.close()
