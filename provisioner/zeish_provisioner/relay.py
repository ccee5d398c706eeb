"""The relay: one host process for each kernel, which ends ZMQ and speaks for whatever machine is running."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import time
from dataclasses import replace
from datetime import datetime
from typing import Any

from zeish_guest.wire import ProtocolError
from zeish_kernel.base.tasks import log
from zeish_kernel.base.text import encodable
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.message import PANEL_REQUEST, Message, format_date, new_header
from zeish_provisioner import restart
from zeish_provisioner.backend import Backend
from zeish_provisioner.sockets import TRACKED, Sockets

_MAX_UNSENT = 32 << 20
_STALL_SECONDS = 10


class Relay:
    def __init__(
        self, sockets: Sockets, backend: Backend, provisioner: restart.RestartChannel | None
    ) -> None:
        self._provisioner = provisioner
        self._sockets = sockets
        self._backend = backend
        self._session = os.urandom(16).hex()
        self._senders: dict[str, list[bytes]] = {}
        self._stalled = self._stopping = self._shut_down = False
        self._stop: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        """Whether a restart follows."""

    async def run(self) -> int:
        """Serve until shutdown or the kernel's death. Returns the exit status."""
        backend = self._backend
        backend.listeners.append(self._deliver)
        self._hear_signals()
        self._watch_parent()
        self._listen()
        starting = asyncio.create_task(self._start())
        self._tell_of_files()
        while True:
            endings: list[asyncio.Future[Any]] = [self._stop, backend.finished]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if not (self._stop.done() and self._stop.result() and await self._restart_in_place()):
                break
        death = None if self._stop.done() else backend.finished.result()
        starting.cancel()
        await asyncio.wait([starting])
        # After a death Jupyter's restarter starts a new relay, which should find the disk.
        await backend.shutdown(restart=self._stop.result() if self._stop.done() else True)
        if not death:
            return 0
        log.error("%s", death)
        return 1

    def _tell_of_files(self) -> None:
        if self._provisioner:
            if self._stop.done() and self._backend.is_at_work():
                self._provisioner.say(restart.MOVING)
            asyncio.get_running_loop().call_later(1, self._tell_of_files)

    def _hear_signals(self) -> None:
        if (
            sys.platform != "win32"
        ):  # there an interrupt is always a message, and nothing asks a process to end
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGINT, self._backend.interrupt)
            for number in (signal.SIGTERM, signal.SIGHUP):
                loop.add_signal_handler(number, self._request_stop, False)

    def _listen(self) -> None:
        self._stopping = False
        self._sockets.listen(self._received, self._welcome)
        self._send("iopub", Message.new("status", {"execution_state": "starting"}))

    async def _restart_in_place(self) -> bool:
        """Returns whether this relay goes on as the restarted kernel. If not, `_stop` says how it ends."""
        provisioner = self._provisioner
        if not provisioner:
            return False
        # Until then a SIGTERM only means that Jupyter finds the restart slow, and must not cost the disk.
        restarted = await self._backend.restart()
        self._stop = asyncio.get_running_loop().create_future()
        if self._shut_down:
            self._request_stop(False)
        elif restarted:
            # Jupyter may remove their files, or choose other ports.
            self._sockets.close()
            provisioner.say(restart.STOPPED)
            word = asyncio.ensure_future(provisioner.hear())
            waits: list[asyncio.Future[Any]] = [word, self._stop]
            await asyncio.wait(waits, timeout=restart.WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            asked = not word.cancel() and word.result() == restart.RESUME
            if (
                asked
                and await self._backend.is_current()
                and not self._stop.done()
                and self._sockets.reopen()
            ):
                self._session, self._senders = os.urandom(16).hex(), {}
                self._listen()
                provisioner.say(restart.RESUMED)
                return True
        self._request_stop(True)
        return False

    async def _start(self) -> None:
        try:
            await self._backend.start()
        except ZeishError as error:
            # Exiting would bury the cause in the server's log. Each cell shows it instead.
            log.error("%s", error)
        except Exception:
            log.exception("The kernel didn't start")

    def _request_stop(self, for_restart: bool) -> None:
        if not self._stop.done():
            self._stop.set_result(for_restart)

    def _watch_parent(self) -> None:
        """End with the Jupyter that started us, as ipykernel does."""
        parent, loop = os.environ.get("JPY_PARENT_PID", ""), asyncio.get_running_loop()
        if not parent.isdecimal() or int(parent) <= 1 or os.getppid() != int(parent):
            return

        def check() -> None:
            if os.getppid() != int(parent):
                self._request_stop(False)
            loop.call_later(2, check)

        check()

    def _received(self, channel: str, sender: list[bytes], parts: list[bytes]) -> None:
        try:
            message = Message.from_parts(parts)
        except ProtocolError as error:
            return log.warning("A client sent %s.", error)
        if channel != "stdin" and message.kind.endswith("_request"):
            self._senders[message.id] = sender
        if message.kind != "shutdown_request":
            if self._stopping:  # as with any kernel that is ending, the client must ask the next one
                return None
            return self._backend.submit(channel, message)
        content = {"status": "ok", "restart": bool(message.content.get("restart"))}
        self._send("iopub", Message.new("status", {"execution_state": "busy"}, message))
        self._send(channel, message.reply(content))
        self._send("iopub", message.reply(content))
        self._send("iopub", Message.new("status", {"execution_state": "idle"}, message))
        if not (self._stopping and content["restart"]):
            self._request_stop(bool(content["restart"]))
        self._stopping = True
        self._shut_down |= not content["restart"]

    def _welcome(self, topic: bytes) -> None:
        with contextlib.suppress(UnicodeDecodeError):
            welcome = Message.new("iopub_welcome", {"subscription": topic.decode()})
            self._sockets.send("iopub", [topic] if topic else [], self._stamped(welcome).parts())

    def _stamped(self, message: Message) -> Message:
        """JupyterLab drops messages when the session changes, and copies of a machine repeat their ids."""
        header = new_header(message.kind, self._session)
        # A cell's duration is read from the guest's own dates. A malformed one would break a client.
        with contextlib.suppress(ValueError, OverflowError):
            header["date"] = format_date(datetime.fromisoformat(str(message.header.get("date"))))
        return replace(message, header=header)

    def _send(self, channel: str, message: Message) -> None:
        address: list[bytes] | None = [encodable(f"kernel.{self._session}.{message.kind}").encode()]
        if channel != "iopub":
            address = self._senders.get(message.parent_id)
            if message.parent.get("msg_type") == PANEL_REQUEST:  # it gets no idle
                self._senders.pop(message.parent_id, None)
        elif message.is_idle:
            self._senders.pop(message.parent_id, None)
        if address is not None:
            self._sockets.send(channel, address, self._stamped(message).parts())

    async def _deliver(self, channel: str, message: Message) -> None:
        for outgoing in self._backend.screen(message):
            if channel == "iopub" and not await self._room_for(outgoing):
                continue
            self._send(channel, outgoing)

    async def _room_for(self, message: Message) -> bool:
        """Wait for slow clients, which slows the guest. One that has stopped reading can't hold up the rest."""
        if self._sockets.unsent <= _MAX_UNSENT:
            self._stalled = False
            return True
        if sum(map(len, message.parts())) <= TRACKED:
            return True
        deadline, unsent = time.monotonic() + _STALL_SECONDS, self._sockets.unsent
        while not self._stalled and (now := self._sockets.unsent) > _MAX_UNSENT:
            if now < unsent:
                deadline, unsent = time.monotonic() + _STALL_SECONDS, now
            elif time.monotonic() > deadline:
                self._stalled = True
                text = (
                    "A client of this kernel has stopped reading, so large outputs are dropped: close it.\n"
                )
                self._send(
                    "iopub",
                    replace(Message.new("stream", {"name": "stderr", "text": text}), parent=message.parent),
                )
            await asyncio.sleep(0.01)
        return not self._stalled
