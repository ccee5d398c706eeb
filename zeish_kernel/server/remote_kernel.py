"""A client's kernel on this server. It outlives its connection, and after a time alone saves itself and ends."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace

from pydantic import BaseModel

from zeish_kernel import magics
from zeish_kernel.api import frames
from zeish_kernel.api.outbox import Outbox, Subject
from zeish_kernel.base import drivers
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.tasks import Tasks, log, to_the_end
from zeish_kernel.base.text import Aside
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel.message import TOO_LARGE, Json, Message
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine import choice
from zeish_kernel.panel.front import Front
from zeish_kernel.runtime import Runtime
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.server.client_workspace import ClientWorkspace, Offer
from zeish_kernel.server.policy import ServerHost

_MOST_KEPT = 32 << 20
"""Of frames for the client. Past that the guest waits for one that is there, and else its output is left out."""
_OUTPUTS = ("stream", "display_data", "update_display_data", "clear_output")
_LEFT_OUT = (
    "Output is left out here, as this computer was away. The history panel has the cell's last output.\n"
)


class Start(BaseModel):
    key: str
    scope: str
    settings: Json
    workspace: Offer
    id: str
    """This start's own, by which the client finds it again."""
    received: int | None = None
    """For a client that comes back: how many frames it has had."""


class RemoteKernel:
    _session: Session
    _front: Front
    _workspace: ClientWorkspace | None = None

    def __init__(
        self, host: ServerHost, tasks: Tasks, start: Start, alone_seconds: float, before: RemoteKernel | None
    ) -> None:
        """`start` has the server's own words for its key and its scope. `before` had that key."""
        self.id, self._key = start.id, start.key
        self.outbox = Outbox()
        self.refusal: asyncio.Future[ZeishError | None] = asyncio.get_running_loop().create_future()
        self._host, self._refusals = host, tasks
        self._alone_seconds = alone_seconds
        self._carrier: asyncio.Task[object] | None = None
        self._restart = True
        self._is_ending = self._is_leaving_out = False
        self._timer = self._wait_for_client()
        self.task = tasks.spawn(self._serve(start, before))

    def _wait_for_client(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._alone_seconds, self._end, False)

    def _end(self, restart: bool) -> None:
        if not self._is_ending:
            self._restart = restart
            self.task.cancel()

    def _let_client_go(self) -> None:
        if self._carrier:
            self._carrier.cancel()
        elif self._workspace:
            self._workspace.calls.fail(MachineError("The kernel's client is gone."))

    @property
    def can_be_rejoined(self) -> bool:
        return not self._is_ending

    async def carry(self, write: Callable[[bytes], Awaitable[object]], theirs: int) -> None:
        """Over one connection, which takes the place of any other."""
        while last := self._carrier:
            last.cancel()
            await asyncio.wait([last])
        self._carrier, self._is_leaving_out = asyncio.current_task(), False
        self._timer.cancel()
        try:
            await write(frames.encode("accepted", {"received": self.outbox.received, "id": self._key}))
            await self.outbox.pump(write, theirs)
        finally:
            self._carrier = None
            self.outbox.wake()
            if self._is_ending:
                self._let_client_go()
            else:
                self._timer = self._wait_for_client()

    def receive(self, carrier: asyncio.Task[None], frame: str | bytes) -> None:
        """Raises `ProtocolError`. What a connection brings after it has been replaced is sent again over the next."""
        if carrier is not self._carrier or not self._workspace:
            return
        name, subject = self.outbox.take(frame, self._host.largest_message)
        if isinstance(subject, Message) and TOO_LARGE in subject.metadata:
            self._refusals.spawn(self._refuse(name, subject))
        elif isinstance(subject, Message):
            self._front.submit(name, subject)
        elif isinstance(subject, bytes):
            self._workspace.calls.received(subject)
        elif name == "interrupt":
            self._session.default.interrupt()
        elif name == "shutdown":
            self._end(subject.get("restart") is True)

    async def _refuse(self, channel: str, request: Message) -> None:
        frontend, most = self._session.default.frontend, format_size(self._host.largest_message)
        await frontend.status("busy", request)
        text = f"This server takes no message that takes over {most}: put the data in a file."
        await frontend.conclude(channel, request, await frontend.failure(request, "TooLarge", text))

    async def _send(self, name: str, message: Message) -> None:
        if not self._carrier and self.outbox.backlog > _MOST_KEPT and message.kind in _OUTPUTS:
            if not self._is_leaving_out:
                self._is_leaving_out = True
                note = Message.new("stream", {"name": "stderr", "text": _LEFT_OUT})
                self.outbox.put(name, replace(note, parent=message.parent))
            return
        self.outbox.put(name, message)
        while self.outbox.backlog > _MOST_KEPT * (1 if self._carrier else 2) and not self._is_ending:
            await self.outbox.changed()

    def _send_call(self, message: Subject) -> None:
        self.outbox.put(frames.CALL, message)

    async def _serve(self, start: Start, before: RemoteKernel | None) -> None:
        host, death = self._host, "The server has ended this kernel."
        try:
            if before:  # its client is gone, whether or not the socket has noticed
                before._end(True)
                before._let_client_go()
                await asyncio.wait([before.task])
            chosen = host.settings(Origin("", "", start.settings, 0))
            with host.room_for(1, chosen.memory or 0):
                runtime = Runtime(host.store, chosen, host.store.home.path, None, "remote kernel", log.info)
                runtime.allowance = host
                runtime.notices += start.workspace.notices
                if drivers.is_emulated(chosen.vmm):
                    runtime.notify(Aside(f"{choice.EMULATED} Its server runs so."))
                workspace = self._workspace = ClientWorkspace(runtime, start.workspace, self._send_call)
                self._session = Session(
                    runtime,
                    magics.Magics(workspace),
                    key=start.key,
                    scope=start.scope,
                    workspace=workspace,
                    spares=host.spares,
                )
                death = str(await self._run(self._session))
        except ZeishError as error:
            with contextlib.suppress(asyncio.InvalidStateError):
                self.refusal.set_result(error)
        finally:
            self._is_ending = True
            self._timer.cancel()
            self.refusal.cancel()
            self.outbox.put("ended", {"message": death})
            self.outbox.close()

    async def _run(self, session: Session) -> ZeishError:
        self._front = Front(session)
        self._host.attend(session, lambda: self._end(False))
        self._host.listen()
        session.default.frontend.listeners.append(self._send)
        starting = Tasks(lambda error: log.warning("A remote kernel didn't start: %s", error))

        async def start() -> None:
            await session.start()
            self._host.refill_spares(session)

        async def close() -> None:
            session.default.frontend.listeners.remove(self._send)
            await starting.cancel()
            await self._front.close()
            await session.shutdown(restart=self._restart)

        try:
            starting.spawn(start())
            self.refusal.set_result(None)
            return await asyncio.shield(session.finished)
        finally:
            self._is_ending = True
            self.outbox.wake()
            if not self._carrier:
                self._let_client_go()
            await to_the_end(close())
