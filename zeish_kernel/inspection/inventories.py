"""Takes a session's inventories, and remembers the last few."""

from __future__ import annotations

import asyncio

from zeish_kernel.inspection import inventory, reader
from zeish_kernel.inspection.inventory import Inventory
from zeish_kernel.runtime import Runtime
from zeish_kernel.workspace import Workspace

_MOST_BYTES = 16 << 20


class Inventories:
    def __init__(self, runtime: Runtime, workspace: Workspace) -> None:
        self.known: dict[str, Inventory] = {}
        """By snapshot, the last used last."""
        self._runtime = runtime
        self._workspace = workspace

    async def of(self, *snapshots: str) -> list[Inventory]:
        """Those that aren't known are read at once, each in its own clone."""
        found = {snapshot: self.known.pop(snapshot) for snapshot in {*snapshots} & self.known.keys()}
        try:
            async with asyncio.TaskGroup() as group:
                for snapshot in {*snapshots} - found.keys():
                    group.create_task(self._read(snapshot, found))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self.known |= found
            while sum(1000 + each.weight for each in self.known.values()) > _MOST_BYTES:
                del self.known[next(iter(self.known))]
        return [found[snapshot] for snapshot in snapshots]

    async def _read(self, snapshot: str, found: dict[str, Inventory]) -> None:
        store = self._runtime.store
        async with (
            store.releasing(await store.acquire(store.pin, snapshot)) as node,
            reader.opened(self._runtime, self._workspace, node) as clone,
        ):
            found[snapshot] = await inventory.take(clone)
