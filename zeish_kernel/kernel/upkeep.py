"""Store work that follows a snapshot or a restore, and that no cell waits for."""

from __future__ import annotations

import asyncio
import contextlib

from zeish_kernel.base.tasks import Tasks, log
from zeish_kernel.errors import SnapshotNotFound, ZeishError
from zeish_kernel.settings import Settings
from zeish_kernel.store import memory_files
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Store


class Upkeep:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._tasks = Tasks()
        self._due: list[Node | None] = []

    def unpin(self, node: Node) -> None:
        self._tasks.spawn(self._store.call(self._store.unpin, node))

    def tidy(self, scope: str, likely: Node | None) -> None:
        """Requests that come close together are served as one."""
        self._due.append(likely)
        if len(self._due) == 1:
            self._tasks.spawn(self._serve(scope))

    async def _serve(self, scope: str) -> None:
        while self._due:
            await asyncio.sleep(0.05)
            due = len(self._due)
            likely = next(filter(None, reversed(self._due)), None)
            try:
                await asyncio.to_thread(self._tidy, scope, likely)
            except (ZeishError, OSError) as error:
                log.warning("The store wasn't tidied: %s", error)
            finally:
                del self._due[:due]

    def _tidy(self, scope: str, likely: Node | None) -> None:
        from zeish_kernel.store import gc

        store, settings = self._store, self._settings
        if likely:
            with (
                contextlib.suppress(SnapshotNotFound, OSError),
                store.pinned(likely.id),
            ):  # it is only a cache
                memory_files.prepare(store, likely)
        gc.evict(store, scope, gc.Budget(settings.autosnapshot_count, settings.autosnapshot_size))
        gc.collect(store)

    async def wait(self) -> None:
        await self._tasks.wait()
