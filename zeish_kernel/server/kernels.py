"""A remote kernel. It lives as long as its WebSocket, and a lost one leaves its disk for the restart."""

from __future__ import annotations

import asyncio
import contextlib
from hashlib import sha256

from pydantic import BaseModel, ValidationError
from tornado.websocket import WebSocketClosedError

from zeish_guest.wire import ProtocolError
from zeish_kernel import magics
from zeish_kernel.api import frames
from zeish_kernel.api.exceptions import SandboxException
from zeish_kernel.base import drivers
from zeish_kernel.base.tasks import Tasks, log, to_the_end
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel.message import Json, Message
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine import choice
from zeish_kernel.panel.front import Front
from zeish_kernel.runtime import Aside, Runtime
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.server.api import Socket
from zeish_kernel.server.client_workspace import ClientWorkspace, Offer
from zeish_kernel.server.policy import ServerHost


class Start(BaseModel):
    key: str
    scope: str
    settings: Json
    workspace: Offer


def _private(host: ServerHost, text: str) -> str:
    """A client's name for something, as one that can't be that of anything local, or another server's."""
    return f"remote{host.suffix}-" + sha256(text.encode(errors="replace")).hexdigest()[:32]


class Channels(Socket):
    label = "Kernel"
    assumed_version = None
    _session: Session | None = None
    _front: Front
    _workspace: ClientWorkspace | None = None
    _restart = True

    def prepare(self) -> None:
        try:
            self.admit()
        except SandboxException as error:
            self.refuse(error)

    def on_message(self, message: str | bytes) -> None:
        try:
            name, subject = frames.decode(message)
            if name == "start" and not self._work:
                self.begin(self._serve(Start.model_validate(subject)))
            elif not (self._session and self._workspace and self._work):
                raise ProtocolError("a frame before its kernel was accepted")
            elif isinstance(subject, Message):
                self._front.submit(name, subject)
            elif isinstance(subject, bytes):
                self._workspace.calls.received(subject)
            elif name == "interrupt":
                self._session.default.interrupt()
            elif name == "shutdown":
                self._restart = subject.get("restart") is True
                self._work.cancel()
        except (ProtocolError, ValidationError) as error:
            log.warning("A remote kernel's client sent %s", error)
            self.close(1002)

    def on_close(self) -> None:
        if self._workspace:
            self._workspace.calls.fail(MachineError("The kernel's client is gone."))
        super().on_close()

    def _send_call(self, message: bytes) -> None:
        self.service.sockets.spawn(self._send(frames.CALL, message))

    async def _send(self, name: str, subject: Message | Json | bytes) -> None:
        with contextlib.suppress(WebSocketClosedError):
            await self.write_message(frames.encode(name, subject), binary=True)

    async def _serve(self, start: Start) -> None:
        host, kernels = self.service.host, self.service.kernels
        key, scope = _private(host, start.key), _private(host, start.scope)
        before, kernels[key] = kernels.get(key), asyncio.current_task()  # type: ignore[assignment]
        try:
            if before:  # its client is gone, whether or not the socket has noticed
                before.cancel()
                await asyncio.wait([before])
            chosen = host.settings(Origin("", "", start.settings, 0))
            with host.room_for(1):
                runtime = Runtime(host.store, chosen, host.store.home.path, None, "remote kernel", log.info)
                runtime.notices += start.workspace.notices
                if drivers.is_emulated(chosen.vmm):
                    runtime.notify(Aside(f"{choice.EMULATED} Its server runs so."))
                self._workspace = ClientWorkspace(runtime, start.workspace, self._send_call)
                ours = magics.Magics(self._workspace)
                session = Session(
                    runtime, ours, key=key, scope=scope, workspace=self._workspace, spares=host.spares
                )
                await self._run(session, Front(session, ours))
        except ZeishError as error:
            await self._send("refused", {"message": str(error)})
        finally:
            if kernels.get(key) is self._work:
                del kernels[key]

    async def _run(self, session: Session, front: Front) -> None:
        self._session, self._front = session, front
        session.default.frontend.listeners.append(self._send)
        starting = Tasks(lambda error: log.warning("A remote kernel didn't start: %s", error))

        async def start() -> None:
            await session.start()
            self.service.host.refill_spares(session)

        async def close() -> None:
            session.default.frontend.listeners.remove(self._send)
            await starting.cancel()
            await self._front.close()
            await session.shutdown(restart=self._restart)

        try:
            starting.spawn(start())
            await self._send("accepted", {})
            death = await asyncio.shield(session.finished)
            await self._send("ended", {"message": str(death)})
        finally:
            await to_the_end(close())
