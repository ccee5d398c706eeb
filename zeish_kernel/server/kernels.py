"""One connection of a remote kernel's client. It starts the kernel, or finds it again."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable
from hashlib import sha256

from pydantic import ValidationError
from tornado.websocket import WebSocketClosedError

from zeish_guest.wire import ProtocolError
from zeish_kernel.api import frames
from zeish_kernel.api.exceptions import SandboxException
from zeish_kernel.base.tasks import log
from zeish_kernel.sdk.sockets import widen
from zeish_kernel.server.api import Socket
from zeish_kernel.server.policy import ServerHost
from zeish_kernel.server.remote_kernel import RemoteKernel, Start

_GONE = "The server has ended this kernel while it was out of reach."
_LONGEST_START = 1 << 20


def _private(host: ServerHost, text: str) -> str:
    """A client's name for something, as one that can't be that of anything local, or another server's."""
    return f"remote{host.suffix}-" + sha256(text.encode(errors="replace")).hexdigest()[:32]


class Channels(Socket):
    label = "Kernel"
    assumed_version = None
    _kernel: RemoteKernel | None = None

    def prepare(self) -> None:
        try:
            self.admit()
        except SandboxException as error:
            self.refuse(error)

    def on_message(self, message: str | bytes) -> None:
        try:
            if self._kernel and self._work:
                return self._kernel.receive(self._work, message)
            if self._work or len(message) > _LONGEST_START:
                raise ProtocolError("a frame before its kernel was accepted")
            name, subject = frames.decode(message)
            if name != "start":
                raise ProtocolError("a frame before its start")
            widen(self.ws_connection)
            self.begin(self._serve(Start.model_validate(subject)))
        except (ProtocolError, ValidationError) as error:
            log.warning("A remote kernel's client sent %.300s", error)
            self.close(1002)

    def _write(self, frame: bytes) -> Awaitable[None]:
        return self.write_message(frame, binary=True)

    async def _serve(self, start: Start) -> None:
        service = self.service
        key = _private(self.host, start.key)
        kernel, refusal = service.kernels.get(key), ""
        if start.received is None:
            start = start.model_copy(update={"key": key, "scope": _private(self.host, start.scope)})
            new = RemoteKernel(self.host, service.sockets, start, service.limits.kernel_seconds, kernel)
            kernel = service.kernels[key] = new
            new.task.add_done_callback(lambda _: service.kernels.get(key) is new and service.kernels.pop(key))
            refusal = str(await asyncio.shield(new.refusal) or "")
        with contextlib.suppress(WebSocketClosedError, ProtocolError):
            if refusal or not (kernel and kernel.id == start.id and kernel.can_be_rejoined):
                return await self._write(frames.encode("refused", {"message": refusal or _GONE}))
            self._kernel = kernel
            await kernel.carry(self._write, start.received or 0)
