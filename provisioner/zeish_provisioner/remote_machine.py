"""A machine on a server, as its client's workspace and forwards reach it."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from zeish_kernel.api.calls import Calls
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import GuestError, MachineError
from zeish_kernel.link import CALL_LIMIT, Reply

_channels = itertools.count()


class RemoteChannel:
    def __init__(self, calls: Calls, number: int) -> None:
        self._calls, self._number = calls, number

    async def send(self, data: dict[str, Any], *blobs: bytes) -> None:
        await self._calls.call("send", *blobs, channel=self._number, data=data)

    async def receive(self) -> Reply:
        async for reply in self:
            return reply
        raise GuestError("The guest closed a channel without an answer.")

    async def __aiter__(self) -> AsyncIterator[Reply]:
        while isinstance(
            data := (answer := await self._calls.call("receive", channel=self._number)).data.get("data"), dict
        ):
            yield Reply(data, answer.blobs)


class RemoteMachine:
    """A workspace's `Guest`."""

    def __init__(self, calls: Calls, number: int) -> None:
        self._calls, self._number = calls, number
        self.tasks = Tasks()
        self.died: asyncio.Future[MachineError] = asyncio.get_running_loop().create_future()

    @contextmanager
    def open(self, service: str, limit: int = CALL_LIMIT) -> Iterator[RemoteChannel]:
        channel = next(_channels)
        self._calls.tell("open", machine=self._number, channel=channel, service=service, limit=limit)
        try:
            yield RemoteChannel(self._calls, channel)
        finally:
            self._calls.tell("close", channel=channel)

    async def call(
        self,
        service: str,
        args: dict[str, Any] | None = None,
        *blobs: bytes,
        limit: int = CALL_LIMIT,
        seconds: float | None = 60,
    ) -> Reply:
        return await self._calls.call(
            "call", *blobs, machine=self._number, service=service, args=args, limit=limit, seconds=seconds
        )

    async def end(self, error: MachineError) -> None:
        self.died.set_result(error)
        await self.tasks.cancel()
