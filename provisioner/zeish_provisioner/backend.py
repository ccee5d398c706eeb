"""The kernel behind a relay."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Protocol

from zeish_kernel import settings
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.frontend import Frontend
from zeish_kernel.kernel.kernel import Listener
from zeish_kernel.kernel.message import PANEL_REQUEST, Message, placeholder_info, refusal

LoadSettings = Callable[[list[str]], settings.Settings]
"""Reads the settings as they are now, and adds its warnings to the list."""


class Backend(Protocol):
    listeners: list[Listener]
    finished: asyncio.Future[ZeishError]

    async def start(self) -> None: ...

    def submit(self, channel: str, message: Message) -> None: ...

    def interrupt(self) -> None: ...

    def screen(self, message: Message) -> list[Message]:
        """What the clients may see of a message."""

    async def restart(self) -> bool:
        """Restart the kernel in the machine that it has. Returns whether that could be done."""

    async def is_current(self) -> bool:
        """After `restart`: whether a new relay would be just like this one, so that this one may go on."""

    def is_at_work(self) -> bool: ...

    async def shutdown(self, *, restart: bool) -> None: ...


class Unusable:
    """Stands where a kernel can't even be set up, and says why in each cell."""

    def __init__(self, error: ZeishError) -> None:
        self.error = error
        self._frontend = Frontend()
        self._tasks = Tasks()
        self.listeners = self._frontend.listeners
        self.finished: asyncio.Future[ZeishError] = asyncio.get_running_loop().create_future()

    async def start(self) -> None:
        raise self.error

    def submit(self, channel: str, message: Message) -> None:
        if channel != "stdin":
            self._tasks.spawn(self._answer(channel, message))

    async def _answer(self, channel: str, request: Message) -> None:
        if request.kind == "kernel_info_request":
            return await self._frontend.answer(channel, request, placeholder_info())
        if request.kind == PANEL_REQUEST:
            return await self._frontend.emit(channel, request.reply(refusal(self.error)))
        await self._frontend.status("busy", request)
        text = f"{self.error} Then restart the kernel."
        reply = await self._frontend.failure(request, type(self.error).__name__, text)
        await self._frontend.conclude(channel, request, reply)

    def interrupt(self) -> None:
        pass

    def screen(self, message: Message) -> list[Message]:
        return [message]

    async def restart(self) -> bool:
        return False

    async def is_current(self) -> bool:
        return False

    def is_at_work(self) -> bool:
        return False

    async def shutdown(self, *, restart: bool) -> None:
        await self._tasks.cancel()
