"""A guest's TCP connection, as it arrives over the link, and joining it to one of the host's."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from zeish_kernel.base.deadlines import patience
from zeish_kernel.link import Channel

PIECE = 1 << 16
Server = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class GuestStream:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.unread = b""
        self.allowance = 1 << 62
        """How much more is read. The rest is dropped."""

    async def read(self) -> bytes:
        """The next piece, which is empty at the end."""
        while piece := self.unread or b"".join((await self._channel.receive()).blobs):
            piece, self.unread = piece[: self.allowance], b""
            if piece:
                self.allowance -= len(piece)
                return piece
        return b""

    async def write(self, piece: bytes) -> None:
        """An empty piece ends this direction."""
        await self._channel.send({}, piece)


async def dial(hosts: Sequence[object], port: int) -> Server:
    """A connection to the first of these that answers."""
    failure = OSError("there is no address")
    for host in hosts:
        try:
            async with asyncio.timeout(patience(10)):
                return await asyncio.open_connection(str(host), port)
        except OSError as error:
            failure = error
    raise failure


async def join(guest: GuestStream, server: Server, *, to_guest: bytes = b"", to_server: bytes = b"") -> None:
    """Carry bytes both ways until both have ended or one fails, and close `server`."""
    reader, writer = server

    async def upward() -> None:
        writer.write(to_server)
        while piece := await guest.read():
            writer.write(piece)
            await writer.drain()
        writer.write_eof()

    async def downward() -> None:
        if to_guest:
            await guest.write(to_guest)
        while piece := await reader.read(PIECE):
            await guest.write(piece)
        await guest.write(b"")

    directions = [asyncio.create_task(upward()), asyncio.create_task(downward())]
    try:
        await asyncio.gather(*directions)
    finally:
        writer.close()
        for task in directions:
            task.cancel()
        await asyncio.gather(*directions, return_exceptions=True)
