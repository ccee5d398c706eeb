"""The kernel behind a relay."""

from __future__ import annotations

import asyncio
import json
import os
import socket
import sys
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from zeish_kernel import settings
from zeish_kernel.api.shared_settings import server_address
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import HostError, SettingsError, ZeishError
from zeish_kernel.kernel.frontend import Frontend
from zeish_kernel.kernel.kernel import Listener
from zeish_kernel.kernel.message import PANEL_REQUEST, Message, placeholder_info, refusal

if TYPE_CHECKING:
    from zeish_kernel.kernel.spares import Spares

LoadSettings = Callable[[list[str]], settings.Settings]
"""Reads the settings as they are now, and adds its warnings to the list."""


class Backend(Protocol):
    listeners: list[Listener]
    finished: asyncio.Future[ZeishError]

    async def start(self) -> None: ...

    def submit(self, channel: str, message: Message) -> None: ...

    def interrupt(self) -> None: ...

    def screen(self, message: Message) -> list[Message]:
        """What the clients may see of a message."""

    async def restart(self) -> bool:
        """Restart the kernel in the machine that it has. Returns whether that could be done."""

    async def is_current(self) -> bool:
        """After `restart`: whether a new relay would be just like this one, so that this one may go on."""

    async def shutdown(self, *, restart: bool) -> None: ...


class Unusable:
    """Stands where a kernel can't even be set up, and says why in each cell."""

    def __init__(self, error: ZeishError) -> None:
        self.error = error
        self._frontend = Frontend()
        self._tasks = Tasks()
        self.listeners = self._frontend.listeners
        self.finished: asyncio.Future[ZeishError] = asyncio.get_running_loop().create_future()

    async def start(self) -> None:
        raise self.error

    def submit(self, channel: str, message: Message) -> None:
        if channel != "stdin":
            self._tasks.spawn(self._answer(channel, message))

    async def _answer(self, channel: str, request: Message) -> None:
        if request.kind == "kernel_info_request":
            return await self._frontend.answer(channel, request, placeholder_info())
        if request.kind == PANEL_REQUEST:
            return await self._frontend.emit(channel, request.reply(refusal(self.error)))
        await self._frontend.status("busy", request)
        text = f"{self.error} Then restart the kernel."
        reply = await self._frontend.failure(request, type(self.error).__name__, text)
        await self._frontend.conclude(channel, request, reply)

    def interrupt(self) -> None:
        pass

    def screen(self, message: Message) -> list[Message]:
        return [message]

    async def restart(self) -> bool:
        return False

    async def is_current(self) -> bool:
        return False

    async def shutdown(self, *, restart: bool) -> None:
        await self._tasks.cancel()


def _notebook(folder: Path) -> Path | None:
    """jupyter_server gives a whole path, and older ones a path from their own root."""
    name = os.environ.get("JPY_SESSION_NAME")
    if not name:
        return None
    return Path(name) if os.path.isabs(name) else folder / Path(name).name


def _spec_settings(config: str | None, spec_file: Path | None) -> dict[str, Any]:
    """From the provisioner if there was one, else from the kernelspec's own file."""
    try:
        if config is not None:
            return dict(json.loads(config))
        if spec_file:
            spec = json.loads(spec_file.read_text("utf-8-sig"))
            return dict(spec.get("metadata", {}).get("kernel_provisioner", {}).get("config", {}))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise SettingsError(
            f"The kernelspec's settings can't be read ({error})", "run `zeish install`"
        ) from None
    return {}


def create(
    connection_file: Path,
    secret: bytes,
    config: str | None,
    spec_file: Path | None,
    spares: Spares | None = None,
    orders: socket.socket | None = None,
) -> Backend:
    # Jupyter keeps both across a restart.
    key = sha256(os.fsencode(connection_file.resolve()) + b"\0" + secret).hexdigest()[:32]

    def load_settings(notices: list[str]) -> settings.Settings:
        return settings.load(Path.cwd(), spec=_spec_settings(config, spec_file), warn=notices.append)

    notebook = _notebook(Path.cwd())
    try:
        if address := server_address():
            from zeish_provisioner.remote import Remote

            if spares:
                spares.clear()
            notices: list[str] = []
            return Remote(address, load_settings(notices), notices, key, notebook)
        if sys.platform != "linux":
            raise HostError(
                "Machines run only on Linux on x86-64",
                "run `zeish serve` on such a host, and set ZEISH_API_URL and ZEISH_API_KEY here",
            )
        from zeish_provisioner.local import Local

        return Local(load_settings, key, notebook, spares, orders)
    except ZeishError as error:
        if spares:
            spares.clear()
        return Unusable(error)
