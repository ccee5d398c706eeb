"""What changes in a folder of a sandbox."""

from __future__ import annotations

import asyncio

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import SandboxException
from zeish_kernel.api.records import FilesystemEvent
from zeish_kernel.sdk.handle import Callback, Handle, notify

_WAIT_SECONDS = 30


class AsyncWatchHandle:
    def __init__(
        self,
        handle: Handle,
        watcher_id: str,
        on_event: Callback[FilesystemEvent],
        on_exit: Callback[Exception],
    ) -> None:
        self._handle, self._id = handle, watcher_id
        self._following = asyncio.create_task(self._follow(on_event, on_exit)) if on_event else None

    async def _follow(self, on_event: Callback[FilesystemEvent], on_exit: Callback[Exception]) -> None:
        try:
            while True:
                for event in await self.get_new_events(_WAIT_SECONDS):
                    await notify(on_event, event)
        except SandboxException as error:
            await notify(on_exit, error)

    async def get_new_events(self, wait: float = 0) -> list[FilesystemEvent]:
        """Those since the last call. If there are none, it waits up to `wait` seconds (60 at most) for one."""
        return await self._handle.call(ops.TakeEvents, watcher_id=self._id, wait=wait)

    async def stop(self) -> None:
        """End the watch."""
        if self._following and self._following is not asyncio.current_task():
            self._following.cancel()
            await asyncio.wait([self._following])
        await self._handle.call(ops.RemoveWatcher, watcher_id=self._id)
