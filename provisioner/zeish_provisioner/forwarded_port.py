"""One link of `%forward`, which carries a browser's HTTP and WebSockets to a port of the kernel's machine."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Callable

from zeish_kernel.base.proxy.messages import Refused, Request, explain, explaining, head, read_request
from zeish_kernel.base.proxy.streams import SocketClient
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import GuestError, ZeishError
from zeish_kernel.workspace.parties import Guest, Stream

_MOST_CONNECTIONS = 64
_LARGEST_PIECE = 1 << 17


class ForwardedPort:
    def __init__(self, machine: Callable[[], Guest], port: int) -> None:
        self._machine, self._port = machine, port
        self._servers: list[asyncio.Server] = []
        self._connections: set[asyncio.StreamWriter] = set()
        self._tasks = Tasks()
        self.host_port = 0
        self.host = ""

    async def listen(self) -> None:
        self._servers.append(await asyncio.start_server(self._connected, "127.0.0.1", 0))
        self.host_port = self._servers[0].sockets[0].getsockname()[1]
        # Browsers try this address first, so another user who took it would learn the name.
        with contextlib.suppress(OSError):
            self._servers.append(await asyncio.start_server(self._connected, "::1", self.host_port))
        # Cookies are shared between the ports of one name, so Jupyter's own name would give the guest its login.
        self.host = f"{secrets.token_hex(16)}.localhost:{self.host_port}"

    def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def ended(_: object) -> None:
            self._connections.discard(writer)
            writer.close()

        if len(self._connections) >= _MOST_CONNECTIONS:
            return writer.transport.abort()
        self._connections.add(writer)
        self._tasks.spawn(self._answer(SocketClient(reader, writer))).add_done_callback(ended)

    async def _answer(self, client: SocketClient) -> None:
        with contextlib.suppress(OSError):  # the browser may hang up at any time
            opening = b""
            async with explaining(client):
                opening = self._admit(client, await read_request(client))
            if opening:
                await self._carry(client, opening)

    def _admit(self, client: SocketClient, request: Request) -> bytes:
        """The head to pass on. A connection carries one request, so that each has its `Host` checked."""
        hosts = [value.lower().encode("latin-1") for name, value in request.headers if name.lower() == "host"]
        if len(hosts) != 1 or not secrets.compare_digest(hosts[0], self.host.encode()):
            raise Refused("Open the whole link that %forward printed.")
        headers = request.headers
        if not any((name.lower(), value.lower()) == ("upgrade", "websocket") for name, value in headers):
            headers = [
                item for item in headers if item[0].lower() not in ("connection", "keep-alive", "upgrade")
            ]
            headers.append(("Connection", "close"))
            if request.length is not None:
                client.allowance = request.length
        return head(f"{request.method} {request.target} {request.version}", headers)

    async def _carry(self, client: SocketClient, opening: bytes) -> None:
        answered, sending = False, Tasks(lambda error: None)
        try:
            with self._machine().open("ports.connect", _LARGEST_PIECE) as channel:
                await channel.send({"port": self._port})
                sending.spawn(_inward(client, opening, channel))
                async for _, blobs in channel:
                    if not (piece := b"".join(blobs)):
                        break
                    answered = True
                    await client.write(piece)
        except ZeishError as error:
            if not answered:
                absent = isinstance(error, GuestError) and error.kind == "NotFound"
                why = (
                    f"Nothing listens on port {self._port} in the kernel"
                    if absent
                    else "The kernel didn't answer"
                )
                await explain(client, 502, f"{why}: start its server, and reload this page.")
        finally:
            await sending.cancel()

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        await self._tasks.cancel()


async def _inward(client: SocketClient, piece: bytes, channel: Stream) -> None:
    try:
        while piece:
            await channel.send({}, piece)
            piece = await client.read()
    finally:
        if not (task := asyncio.current_task()) or not task.cancelling():
            await channel.send({})
