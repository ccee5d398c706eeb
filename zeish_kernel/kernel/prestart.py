"""Starts the machine of a `%restore` while the old guest is still reading that cell."""

from __future__ import annotations

import asyncio
import contextlib

from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel import magic_cells
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names
from zeish_kernel.store.records import Node


class Prestart:
    """A guess, and never more: only the guest's request restores. A start that fails is left for that to repeat."""

    def __init__(self, runtime: Runtime, tasks: Tasks) -> None:
        self._runtime = runtime
        self._tasks = tasks
        self._begun: asyncio.Task[Machine | None] | None = None

    def guess(self, code: str, scope: str) -> None:
        words = magic_cells.lone_magic(code)
        if len(words) == 2 and words[0] == "%restore" and self._runtime.settings.magics and not self._begun:
            self._begun = self._tasks.spawn(self._start(scope, words[1]))

    async def _start(self, scope: str, name: str) -> Machine | None:
        store = self._runtime.store
        with contextlib.suppress(ZeishError, OSError):
            async with store.releasing(await store.acquire(names.resolve, store, scope, name)) as node:
                if node.memory and node.disk:
                    machine = await Machine.start(self._runtime, node, role="kernel")
                    machine.tasks.spawn(machine.greet())
                    return machine
        return None

    async def take(self, node: Node) -> Machine | None:
        """The machine, if it is of this node. It is then the caller's to stop."""
        machine = await asyncio.shield(self._begun) if self._begun else None
        if not self._begun or not machine or machine.origin.id != node.id or machine.died.done():
            return None
        self._begun = None
        return machine

    def drop(self) -> None:
        if self._begun:
            self._tasks.spawn(self._stop(self._begun))
            self._begun = None

    @staticmethod
    async def _stop(starting: asyncio.Task[Machine | None]) -> None:
        if machine := await starting:
            await machine.stop()
