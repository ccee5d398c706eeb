"""Records over a socket pair, between a kernel's process and its gateway."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import socket


class Pipe:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._finished = False

    @classmethod
    async def on(cls, end: socket.socket) -> Pipe:
        return cls(*await asyncio.open_unix_connection(sock=end, limit=1 << 20))

    async def send(self, record: object) -> None:
        """If the other end has gone, it is `receive` that says so."""
        if not self._finished and not self._writer.is_closing():
            data = pickle.dumps(record)
            self._writer.writelines([len(data).to_bytes(8), data])
            with contextlib.suppress(ConnectionError):
                await self._writer.drain()

    async def receive(self) -> object | None:
        """The next record, or None once the other end has finished."""
        try:
            size = int.from_bytes(await self._reader.readexactly(8))
            record: object = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return record

    def finish(self) -> None:
        """Send no more, but go on receiving."""
        self._finished = True
        with contextlib.suppress(OSError):
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.close()
