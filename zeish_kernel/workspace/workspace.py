"""One kernel's workspace, across the machines that it runs on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from zeish_kernel.context import Context
from zeish_kernel.errors import RequestRefused

if TYPE_CHECKING:
    from zeish_kernel.machine.machine import Machine

Say = Callable[[str], None]
"""Shows a line in the running cell."""


class Workspace:
    def __init__(self, context: Context) -> None:
        self._context = context

    def wake_args(self, reason: str) -> dict[str, Any]:
        """What to add to the guest's `wake` call. `reason` is `new`, `restore` or `clone`."""
        return {"cwd": "/home/user"} if reason == "new" else {}

    async def attach(self, machine: Machine, reason: str) -> None:
        """A machine has woken: the kernel's own, or a clone."""

    async def before_cell(self, machine: Machine, say: Say) -> None:
        """It is cancelled if the user interrupts."""

    async def after_cell(self, machine: Machine, say: Say) -> None:
        """The cell's reply waits for this. It is cancelled if the user interrupts."""

    async def collect(self, clone: Machine, globs: list[str], index: int, say: Say) -> None:
        raise RequestRefused("--collect needs a workspace.")

    async def upload(self, machine: Machine, path: str, say: Say) -> str:
        """Returns a sentence on what was done."""
        raise RequestRefused("%upload needs a workspace.")

    async def download(self, machine: Machine, path: str, say: Say) -> str:
        raise RequestRefused("%download needs a workspace.")

    def describe(self) -> str:
        return "none"

    async def close(self) -> None:
        pass
