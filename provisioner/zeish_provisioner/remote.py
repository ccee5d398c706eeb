"""A kernel whose machines run on a server. Nothing here needs Linux."""

from __future__ import annotations

import asyncio
import getpass
import os
import socket
import time
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import TYPE_CHECKING

from tornado.websocket import WebSocketClientConnection, WebSocketClosedError

from zeish_guest.wire import ProtocolError
from zeish_kernel.api import frames
from zeish_kernel.api.exceptions import AuthenticationException, SandboxException
from zeish_kernel.api.outbox import Outbox
from zeish_kernel.api.shared_settings import for_server
from zeish_kernel.base.control import Json, Listener, Target
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel.message import Message
from zeish_kernel.panel import held
from zeish_kernel.sdk import sockets
from zeish_kernel.settings import Settings
from zeish_provisioner import terminal
from zeish_provisioner.backend import Unusable
from zeish_provisioner.outputs import Screen
from zeish_provisioner.remote_workspace import RemoteWorkspace

if TYPE_CHECKING:
    from zeish_kernel.api.operations import Backend

_WAITING = "The kernel's server can't be reached. This cell runs once it can be again.\n"
_PING_SECONDS = 15
_LONGEST_PAUSE = 5


class Remote:
    def __init__(
        self, address: tuple[str, str], chosen: Settings, notices: list[str], key: str, notebook: Path | None
    ) -> None:
        self._url, self._secret = address
        place = notebook or Path.cwd()
        self._outbox = Outbox()
        self._early: list[tuple[str, Message]] | None = []
        """What the clients have sent before the server's first answer."""
        self._is_refused = False
        self._lost_at: float | None = None
        scope = chosen.snapshot_scope or f"{getpass.getuser()}@{socket.gethostname()}:{place}"
        owner = scope if notebook or chosen.snapshot_scope else f"{scope} {key}"
        self._workspace = RemoteWorkspace(
            chosen,
            Path.cwd(),
            notebook,
            owner,
            lambda message: self._outbox.put(frames.CALL, message),
        )
        self._start = {
            "id": os.urandom(16).hex(),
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
        self._key, self._id_there = key, ""
        self._server: Backend | None = None
        self._listener = Listener(Home(), lambda: [Target(key, str(place), "remote")], self._pass_on)

    def _pass_on(self, request: Json) -> AsyncGenerator[bytes]:
        """What `zeish shell` and the like ask of its machine."""
        from zeish_kernel.api import local
        from zeish_kernel.sdk import remote

        self._server = self._server or remote.Remote(self._url, self._secret)
        return local.serve(self._server, request, sandbox_id=self._id_there or self._key)

    async def start(self) -> None:
        try:
            connection, theirs = await self._connect(None, _PING_SECONDS)
        except ZeishError as error:
            self._fallback.error, self._is_refused = error, True
            raise
        else:
            self._reading = self._tasks.spawn(self._converse(connection, theirs))
        finally:
            early, self._early = self._early or [], None
            for channel, message in early:
                self.submit(channel, message)

    async def _connect(self, received: int | None, ping: float) -> tuple[WebSocketClientConnection, object]:
        """And how many frames the server has had. Only a `MachineError` is its own refusal."""
        connection = await sockets.connect(self._url + frames.ROUTE, self._secret, ping)
        try:
            await connection.write_message(
                frames.encode("start", {**self._start, "received": received}), binary=True
            )
            name, answer = frames.decode(await connection.read_message() or b"")
        except (WebSocketClosedError, ProtocolError) as error:
            connection.close()
            raise sockets.unreachable(self._url, error) from None
        facts = answer if isinstance(answer, dict) else {}
        if name != "accepted":
            connection.close()
            raise MachineError(str(facts.get("message")))
        self._id_there = str(facts.get("id"))
        return connection, facts.get("received")

    async def _converse(self, connection: WebSocketClientConnection, theirs: object) -> None:
        """Over as many connections as it takes, until the kernel ends."""
        death: ZeishError = MachineError("The kernel has been shut down.")
        ping: float = _PING_SECONDS
        try:
            while True:
                had = self._outbox.received
                await self._carry(connection, theirs)
                # A ping waits behind a large frame, which a slow line would otherwise never get across.
                ping = _PING_SECONDS if self._outbox.received > had else 2 * ping
                connection, theirs = await self._reconnect(ping)
        except ProtocolError as error:
            death = MachineError(f"The server sent {error}.")
        except ZeishError as error:
            death = error
        finally:
            await self._workspace.close(MachineError(str(death)))
            self.finished.set_result(death)

    async def _carry(self, connection: WebSocketClientConnection, theirs: object) -> None:
        """Returns when the connection is lost, and raises when the kernel has ended."""
        writing = Tasks(lambda error: connection.close())
        writing.spawn(self._outbox.pump(lambda frame: connection.write_message(frame, binary=True), theirs))
        try:
            while frame := await connection.read_message():
                name, subject = self._outbox.take(frame)
                if isinstance(subject, Message):
                    await self._emit(name, subject)
                elif isinstance(subject, bytes):
                    self._workspace.calls.received(subject)
                elif name == "ended":
                    raise MachineError(str(subject.get("message")))
        finally:
            connection.close()
            await writing.cancel()

    async def _reconnect(self, ping: float) -> tuple[WebSocketClientConnection, object]:
        self._lost_at, pause = time.monotonic(), 0.1
        while True:
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
            try:
                found, self._lost_at = await self._connect(self._outbox.received, ping), None
                return found
            except SandboxException as error:
                if isinstance(error, AuthenticationException):
                    raise

    async def _emit(self, channel: str, message: Message) -> None:
        for listener in self.listeners:
            await listener(channel, message)

    def submit(self, channel: str, message: Message) -> None:
        if held.is_asked_for(message):
            self._tasks.spawn(self._serve_held(channel, message))
        elif terminal.is_asked_for(message):
            self._tasks.spawn(self._emit(channel, terminal.answer(message, self._key)))
        elif self._early is not None:
            self._early.append((channel, message))
        elif self._is_refused:
            self._fallback.submit(channel, message)
        else:
            self._outbox.put(channel, message)
            if self._is_cut_off and message.kind == "execute_request" and not message.content.get("silent"):
                waiting = Message.new("stream", {"name": "stderr", "text": _WAITING}, message)
                self._tasks.spawn(self._emit("iopub", waiting))

    @property
    def _is_cut_off(self) -> bool:
        return self._lost_at is not None and time.monotonic() > self._lost_at + 2 * _LONGEST_PAUSE

    async def _serve_held(self, channel: str, request: Message) -> None:
        await self._emit(channel, await held.answer(self._workspace.workspace, request))

    def is_at_work(self) -> bool:
        return self._workspace.workspace.is_moving_files

    def interrupt(self) -> None:
        self._outbox.put("interrupt", {})

    async def restart(self) -> bool:
        """The server hands its machine over to the next connection."""
        return False

    async def is_current(self) -> bool:
        return False

    async def shutdown(self, *, restart: bool) -> None:
        if self._reading:
            self._outbox.put("shutdown", {"restart": restart})
            deadline = time.monotonic() + patience(30)
            while not self._reading.done() and not self._is_cut_off and time.monotonic() < deadline:
                await asyncio.wait([self._reading], timeout=1)
                if self.is_at_work():
                    deadline = time.monotonic() + patience(30)
        await self._listener.close()
        await self._tasks.cancel()
