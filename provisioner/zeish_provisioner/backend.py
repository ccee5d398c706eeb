"""The kernel behind a relay."""

from __future__ import annotations

import asyncio
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

from zeish_kernel import magics, settings
from zeish_kernel.api.shared_settings import server_address
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import paced
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import SettingsError, ZeishError
from zeish_kernel.kernel.frontend import Frontend
from zeish_kernel.kernel.kernel import Listener
from zeish_kernel.kernel.message import Message, placeholder_info
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine.choice import announce_emulation, check_host
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store
from zeish_provisioner.outputs import Screen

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


class Local:
    """A kernel whose machines run on this host."""

    def __init__(self, load_settings: LoadSettings, key: str) -> None:
        notices: list[str] = []
        self._load_settings = load_settings
        self._settings = load_settings(notices)
        check_host()
        folder = Path.cwd()
        notebook = _notebook(folder)
        self._store = Store(Home(), lazy=True)
        label, progress = str(notebook or folder), paced(self._progress)
        runtime = Runtime(self._store, self._settings, folder, notebook, label, progress, notices)
        self._session = Session(runtime, magics.serve, key=key)
        self._loop = asyncio.get_running_loop()
        self._started = time.time()
        self.listeners = self._session.default.frontend.listeners
        self.finished = self._session.finished
        self.screen = Screen(self._settings.outputs)
        self.submit = self._session.default.submit
        self.interrupt = self._session.default.interrupt

    async def start(self) -> None:
        await self._session.start()
        self._announce_emulation()
        # What the first snapshot needs is loaded once the first cell has had the host to itself.
        await asyncio.sleep(1)
        for module in ("magics.handlers", "store.gc"):
            await asyncio.to_thread(importlib.import_module, f"zeish_kernel.{module}")
        await asyncio.to_thread(self._session.machine.driver.prepare_capture)

    def _announce_emulation(self) -> None:
        announce_emulation(self._session.runtime, self._session.machine.platform.vmm)

    def _progress(self, step: str) -> None:
        print(f"zeish: {step}", file=sys.stderr, flush=True)
        context = self._session.default
        self._loop.call_soon_threadsafe(lambda: context.say(step) if context.current else None)

    async def restart(self) -> bool:
        self.screen = Screen(self._settings.outputs)
        return await self._session.restart()

    def _settings_now(self) -> settings.Settings | None:
        """None if they can't be read, which the next relay will say."""
        try:
            return self._load_settings([])
        except (ZeishError, OSError):
            return None

    async def is_current(self) -> bool:
        now = self._settings_now()
        if not now or now.trait_values() != self._settings.trait_values():
            return False
        try:
            current = not _upgraded_since(self._started) and await self._session.is_current()
        except (ZeishError, OSError):
            return False
        if current:  # otherwise the next relay will
            self._announce_emulation()
        return current

    async def shutdown(self, *, restart: bool) -> None:
        await self._session.shutdown(restart=restart, following=self._settings_now() if restart else None)
        self._store.close()


def _upgraded_since(moment: float) -> bool:
    ours = (module for name, module in list(sys.modules.items()) if name.startswith("zeish_"))
    return any(os.stat(module.__file__).st_mtime > moment for module in ours if module.__file__)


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


def create(connection_file: Path, secret: bytes, config: str | None, spec_file: Path | None) -> Backend:
    # Jupyter keeps both across a restart.
    key = sha256(os.fsencode(connection_file.resolve()) + b"\0" + secret).hexdigest()[:32]

    def load_settings(notices: list[str]) -> settings.Settings:
        return settings.load(Path.cwd(), spec=_spec_settings(config, spec_file), warn=notices.append)

    try:
        if address := server_address():
            from zeish_provisioner.remote import Remote

            notices: list[str] = []
            return Remote(address, load_settings(notices), notices, key, _notebook(Path.cwd()) or Path.cwd())
        return Local(load_settings, key)
    except ZeishError as error:
        return Unusable(error)
