"""A client's connection, however it arrives, and joining it to one of the host's."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence

from zeish_kernel.base.deadlines import patience

PIECE = 1 << 16
Server = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Client(ABC):
    """The connection of a program that isn't trusted."""

    def __init__(self) -> None:
        self.unread = b""
        self.allowance = 1 << 62
        """How much more is read. The rest is dropped."""

    async def read(self) -> bytes:
        """The next piece, which is empty at the end."""
        while piece := self.unread or await self._receive():
            piece, self.unread = piece[: self.allowance], b""
            if piece:
                self.allowance -= len(piece)
                return piece
        return b""

    @abstractmethod
    async def _receive(self) -> bytes:
        """A piece of bounded size, which is empty at the end."""

    @abstractmethod
    async def write(self, piece: bytes) -> None:
        """An empty piece ends this direction."""


class SocketClient(Client):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__()
        self._reader = reader
        self._writer = writer

    async def _receive(self) -> bytes:
        return await self._reader.read(PIECE)

    async def write(self, piece: bytes) -> None:
        if piece:
            self._writer.write(piece)
            await self._writer.drain()
        else:
            self._writer.write_eof()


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


async def join(client: Client, server: Server, *, to_client: bytes = b"", to_server: bytes = b"") -> None:
    """Carry bytes both ways until both have ended or one fails, and close `server`."""
    reader, writer = server

    async def upward() -> None:
        writer.write(to_server)
        while piece := await client.read():
            writer.write(piece)
            await writer.drain()
        writer.write_eof()

    async def downward() -> None:
        if to_client:
            await client.write(to_client)
        while piece := await reader.read(PIECE):
            await client.write(piece)
        await client.write(b"")

    directions = [asyncio.create_task(upward()), asyncio.create_task(downward())]
    try:
        await asyncio.gather(*directions)
    except BaseException:
        writer.transport.abort()  # closing would wait for a server that may never read
        raise
    finally:
        writer.close()
        for task in directions:
            task.cancel()
        await asyncio.gather(*directions, return_exceptions=True)
