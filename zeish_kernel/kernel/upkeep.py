"""Store work that follows a snapshot or a restore, and that no cell waits for."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable

from zeish_kernel.base.tasks import Tasks, as_error, to_the_end
from zeish_kernel.errors import SnapshotError
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import memory_files, step_files, undo_notes
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Store, new_id

CHORES_AFTER, CHORES_EVERY = 120, 3600
_OVER_THE_LIMIT = (
    "The automatic snapshots in use are over `store_limit`, so %undo may go back only one step: "
    "raise that setting, or see `zeish du`."
)


def age(store: Store, stop: threading.Event) -> None:
    """Trim and compress what has aged, in any scope."""
    from zeish_kernel.store import cold, gc

    step_files.trim(store)
    if cold.compress(store, stop):
        gc.collect(store)


class Upkeep:
    """A failure is told to the user once, and the next request tries everything again."""

    def __init__(
        self,
        runtime: Runtime,
        say: Callable[[str], None],
        on_done: Callable[[], None],
        undo_targets: Callable[[], list[str]],
        key: str,
    ) -> None:
        """`key` is the session's, if it can be restarted."""
        self.replaced: set[str] = set()
        """Automatic snapshots of a state that has a later one."""
        self.saving_since: float | None = None
        """While a snapshot is being taken that the history doesn't have yet."""
        self._undo_targets = undo_targets
        self._on_done = on_done
        self._store = runtime.store
        self._settings = runtime.settings
        self._say = say
        self._tasks = Tasks()
        self._due: list[Node | None] = []
        self._told = ""
        self._id = key or new_id()
        self._protects = self._warned = False
        self._chores, self._stop = Tasks(), threading.Event()
        self._chores_due = 0 if key else math.inf  # a user's own program must be free to exit at once

    def tidy(self, scope: str, likely: Node | None) -> None:
        """Requests that come close together are served as one."""
        self._due.append(likely)
        if len(self._due) == 1:
            self._tasks.spawn(self._serve(scope))
        if (now := time.time()) > self._chores_due:
            self._chores_due = now + CHORES_EVERY
            self._chores.spawn(self._do_chores())

    async def _do_chores(self) -> None:
        """By then a user who has come for yesterday's state has taken it."""
        await asyncio.sleep(CHORES_AFTER)
        with contextlib.suppress(SnapshotError, OSError):  # `tidy` tells of what lasts
            await to_the_end(asyncio.to_thread(age, self._store, self._stop))

    async def _serve(self, scope: str) -> None:
        while self._due:
            await asyncio.sleep(0.05)
            due = len(self._due)
            likely = next(filter(None, reversed(self._due)), None)
            try:
                replaced, self.replaced = self.replaced, set()
                known = self._undo_targets(), replaced, self.saving_since or time.time()
                await asyncio.to_thread(self._tidy, scope, likely, *known)
                # A move may have come meanwhile, so they are asked for again.
                fits = await asyncio.to_thread(self._keep_to_limit, scope, self._undo_targets())
                self._told = ""
                if not fits and not self._warned and self._settings.autosnapshot != "off":
                    self._warned = True
                    self._say(_OVER_THE_LIMIT)
            except Exception as failure:
                text = f"Recent snapshots may not be on disk yet, and old ones weren't freed. {as_error(failure)}"
                if text != self._told:
                    self._say(text)
                self._told = text
            finally:
                del self._due[:due]
                self._on_done()

    def _tidy(
        self, scope: str, likely: Node | None, undo_targets: list[str], replaced: set[str], as_of: float
    ) -> None:
        from zeish_kernel.store import gc

        store, settings = self._store, self._settings
        try:
            if likely:
                with (
                    contextlib.suppress(SnapshotError, OSError),
                    store.pinned(likely.id),
                ):  # it is only a cache
                    memory_files.anticipate(
                        store, likely, overlays=Machine.takes_overlay(likely.manifest.platform)
                    )
            budget = gc.Budget(settings.autosnapshot_count, settings.autosnapshot_size)
            gc.evict(store, scope, budget, spared=undo_targets, replaced=replaced, as_of=as_of)
        finally:
            gc.collect(store)

    def _keep_to_limit(self, scope: str, undo_targets: list[str]) -> bool:
        """Returns whether the store is within it."""
        from zeish_kernel.store import limit

        self._note(undo_targets)
        return limit.enforce(self._store, self._settings.store_limit, scope)

    def _note(self, undo_targets: list[str]) -> None:
        undo_notes.write(self._store, self._id, undo_targets)
        self._protects = bool(undo_targets)

    async def protect_undo(self) -> None:
        """Ahead of the next `tidy`, which tells of a failure."""
        with contextlib.suppress(SnapshotError, OSError):
            await self._store.call(self._note, self._undo_targets())

    async def settle(self) -> None:
        await self._tasks.wait()

    async def close(self, *, restart: bool) -> None:
        self._stop.set()
        await self._chores.cancel()
        await self.settle()
        if self._protects and not restart:
            with contextlib.suppress(SnapshotError, OSError):  # the note then lasts as long as this process
                await self._store.call(self._note, [])
