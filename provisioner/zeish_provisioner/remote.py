"""A kernel whose machines run on a server. Nothing here needs Linux."""

from __future__ import annotations

import asyncio
import contextlib
import getpass
import socket
import time
from pathlib import Path

from tornado.websocket import WebSocketClientConnection, WebSocketClosedError

from zeish_guest.wire import ProtocolError
from zeish_kernel.api import frames
from zeish_kernel.api.shared_settings import for_server
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel.message import Json, Message
from zeish_kernel.panel import held
from zeish_kernel.sdk import sockets
from zeish_kernel.settings import Settings
from zeish_provisioner.backend import Unusable
from zeish_provisioner.outputs import Screen
from zeish_provisioner.remote_workspace import RemoteWorkspace

_LOST = "The connection to the server was lost: restart the kernel. Its disk and its snapshots are kept."


class Remote:
    def __init__(
        self, address: tuple[str, str], chosen: Settings, notices: list[str], key: str, notebook: Path | None
    ) -> None:
        self._url, self._secret = address
        place = notebook or Path.cwd()
        self._outbox: asyncio.Queue[tuple[str, Message | Json | bytes]] = asyncio.Queue()
        scope = chosen.snapshot_scope or f"{getpass.getuser()}@{socket.gethostname()}:{place}"
        owner = scope if notebook or chosen.snapshot_scope else f"{scope} {key}"
        self._workspace = RemoteWorkspace(
            chosen,
            Path.cwd(),
            notebook,
            owner,
            lambda message: self._outbox.put_nowait((frames.CALL, message)),
        )
        self._start = {
            "key": key,
            "scope": scope,
            # The server's defaults are a sandbox's, and it refuses a `snapshot` rather than ignore it.
            "settings": for_server(
                chosen, {}, ["magics", "autosnapshot", *["snapshot"] * bool(chosen.snapshot)]
            ),
            "workspace": self._workspace.offer(notices),
        }
        self._fallback = Unusable(MachineError("The kernel has not reached its server."))
        self._tasks = Tasks()
        self._reading: asyncio.Task[None] | None = None
        self.listeners = self._fallback.listeners
        self.finished = self._fallback.finished
        self.screen = Screen(chosen.outputs)

    async def start(self) -> None:
        try:
            connection = await self._connect()
        except ZeishError as error:
            self._fallback.error = error
            self._tasks.spawn(self._refuse_all())
            raise
        self._tasks.spawn(self._write(connection))
        self._reading = self._tasks.spawn(self._read(connection))

    async def _connect(self) -> WebSocketClientConnection:
        connection = await sockets.connect(self._url + frames.ROUTE, self._secret)
        try:
            await connection.write_message(frames.encode("start", self._start), binary=True)
            name, answer = frames.decode(await connection.read_message() or b"")
        except (WebSocketClosedError, ProtocolError) as error:
            raise sockets.unreachable(self._url, error) from None
        if name != "accepted":
            raise MachineError(str(answer.get("message")) if isinstance(answer, dict) else _LOST)
        return connection

    async def _refuse_all(self) -> None:
        while True:
            name, subject = await self._outbox.get()
            if isinstance(subject, Message):
                self._fallback.submit(name, subject)

    async def _write(self, connection: WebSocketClientConnection) -> None:
        with contextlib.suppress(WebSocketClosedError):  # the reader reports it
            while True:
                name, subject = await self._outbox.get()
                await connection.write_message(frames.encode(name, subject), binary=True)

    async def _read(self, connection: WebSocketClientConnection) -> None:
        death = MachineError(_LOST)
        try:
            while frame := await connection.read_message():
                name, subject = frames.decode(frame)
                if isinstance(subject, Message):
                    for listener in self.listeners:
                        await listener(name, subject)
                elif isinstance(subject, bytes):
                    self._workspace.calls.received(subject)
                elif name == "ended":
                    death = MachineError(str(subject.get("message")))
        finally:
            connection.close()
            await self._workspace.close(death)
            self.finished.set_result(death)

    def submit(self, channel: str, message: Message) -> None:
        if held.is_asked_for(message):
            self._tasks.spawn(self._serve_held(channel, message))
        else:
            self._outbox.put_nowait((channel, message))

    async def _serve_held(self, channel: str, request: Message) -> None:
        reply = await held.answer(self._workspace.workspace, request)
        for listener in self.listeners:
            await listener(channel, reply)

    def is_moving_files(self) -> bool:
        return self._workspace.workspace.is_moving_files

    def interrupt(self) -> None:
        self._outbox.put_nowait(("interrupt", {}))

    async def restart(self) -> bool:
        """The server hands its machine over to the next connection."""
        return False

    async def is_current(self) -> bool:
        return False

    async def shutdown(self, *, restart: bool) -> None:
        if self._reading:
            self._outbox.put_nowait(("shutdown", {"restart": restart}))
            deadline = time.monotonic() + patience(30)
            while not self._reading.done() and time.monotonic() < deadline:
                await asyncio.wait([self._reading], timeout=1)
                if self.is_moving_files():
                    deadline = time.monotonic() + patience(30)
        await self._tasks.cancel()
