"""The volumes of one realm. Each is a folder called `ID.NAME`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from weakref import WeakValueDictionary

from zeish_kernel.base import locks
from zeish_kernel.base.files import fsync
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.errors import HostError, RequestRefused, StoreFull
from zeish_kernel.store.store import RESERVE, Store
from zeish_kernel.workspace.volumes.volume import Use, Volume, make

MOST_VOLUMES = 1000


class Volumes:
    """Use it from one event loop. Other processes may use the same volumes."""

    def __init__(self, store: Store, realm: str, room: Callable[[], Awaitable[float]]) -> None:
        """`room` is as `Host.room_to_store`."""
        self.store, self._realm, self._room = store, realm, room
        self._folder = store.home.path / "volumes" / realm
        self._open: WeakValueDictionary[str, Volume] = WeakValueDictionary()
        self.use = Use()
        self._is_counted = False
        self._turn = asyncio.Lock()

    def _names(self) -> dict[str, str]:
        """By id."""
        listed = os.listdir(self._folder) if self._folder.exists() else []
        return dict(name.split(".") for name in listed if name.count(".") == 1 and name[0] != ".")

    async def names(self) -> dict[str, str]:
        return await asyncio.to_thread(self._names)

    def open(self, volume_id: str, name: str) -> Volume:
        """One of the `names`, though it may have been destroyed since."""
        return self._open.setdefault(volume_id, Volume(self._folder / f"{volume_id}.{name}", self.use))

    async def find(self, volume_id: str) -> Volume | None:
        name = (await self.names()).get(volume_id)
        return self.open(volume_id, name) if name else None

    async def stored(self) -> int:
        """The bytes that they take. Only its first call reads the disk."""

        def count() -> None:
            for volume_id, name in self._names().items():
                with contextlib.suppress(HostError):  # it has gone, or says what is wrong when it is used
                    size = Volume(self._folder / f"{volume_id}.{name}", self.use).stored()
                    self.use.by_volume.setdefault(volume_id, size)

        if not self._is_counted:
            async with self._turn:
                if not self._is_counted:
                    await to_the_end(asyncio.to_thread(count))
                    self._is_counted = True
        return self.use.total

    async def ceiling(self) -> float:
        """What `stored` may rise to."""
        stored = await self.stored()
        try:
            room = await self._room()
        except StoreFull:
            room = 0
        return stored + min(room, shutil.disk_usage(self.store.home.path).free - RESERVE)

    async def create(self, name: str) -> Volume | None:
        """None if the name is taken."""

        def create(draft: Path) -> bool:
            with (
                self.store.needing_room(),
                locks.locked(self.store.home.folder("volumes", self._realm) / ".lock"),
            ):
                if name in (names := self._names()).values():
                    return False
                if len(names) >= MOST_VOLUMES:
                    raise RequestRefused(f"There are {MOST_VOLUMES:,} volumes already", "destroy one")
                make(draft)
                draft.rename(volume.folder)
                for folder in (self._folder, *self._folder.parents[:2]):  # they may be new too
                    fsync(folder)
            self.use.by_volume[volume.id] = volume.stored()
            return True

        await self._room()
        volume = self.open(os.urandom(10).hex(), name)
        async with self._turn:
            return volume if await to_the_end(asyncio.to_thread(create, self.store.scratch())) else None

    async def destroy(self, volume: Volume) -> None:
        def destroy() -> None:
            volume.folder.rename(gone := self.store.scratch())
            self.use.by_volume.pop(volume.id, None)
            fsync(self._folder)
            shutil.rmtree(gone, ignore_errors=True)

        await self.stored()  # or a count under way might bring it back
        await volume.alone(destroy)
