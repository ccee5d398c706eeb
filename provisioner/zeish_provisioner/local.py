"""A kernel whose machines run on this host."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

from zeish_kernel import magics, settings
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import paced
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.base.text import printable
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel import environment
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.spares import Spares, until_quiet
from zeish_kernel.machine.choice import announce_emulation, check_host
from zeish_kernel.panel.front import Front
from zeish_kernel.reach import Reach
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store
from zeish_provisioner import terminal
from zeish_provisioner.backend import LoadSettings
from zeish_provisioner.forwards import Forwards
from zeish_provisioner.outputs import Screen


class Local:
    def __init__(
        self,
        load_settings: LoadSettings,
        key: str,
        notebook: Path | None,
        spares: Spares | None,
        orders: socket.socket | None,
    ) -> None:
        """`spares` is what this relay had ready, and `orders` where it asks for the next: see `spare_pool.py`."""
        notices: list[str] = []
        self._load_settings = load_settings
        self._settings = load_settings(notices)
        check_host()
        folder, home = Path.cwd(), Home()
        project = environment.choose(home, folder, self._settings, notices.append)
        self._spares, self._orders = spares, orders
        usable = spares if spares and spares.store.home.path == home.path else None
        self._store = usable.store if usable else Store(home, lazy=True)
        label, progress = str(notebook or folder), paced(self._progress)
        runtime = Runtime(self._store, self._settings, folder, notebook, label, progress, notices, project)
        self._forwards = Forwards(lambda: self._session.machine)
        ours = magics.Magics(self._forwards)
        self._session: Session = Session(runtime, ours, key=key, spares=usable)
        self._loop = asyncio.get_running_loop()
        self._started = time.time()
        self.listeners = self._session.default.frontend.listeners
        self.finished = self._session.finished
        self.screen = Screen(self._settings.outputs)
        self._front = Front(self._session)
        self._key, self._reach = key, Reach(self._session, signal.SIGTERM)
        self._tasks = Tasks()
        self.interrupt = self._session.default.interrupt

    async def start(self) -> None:
        try:
            await self._session.start()
        finally:
            if self._spares:
                self._spares.clear()
        self._announce()
        await asyncio.gather(self._order_spares(), self._prepare_snapshots())

    def submit(self, channel: str, message: Message) -> None:
        if terminal.is_asked_for(message):
            self._tasks.spawn(
                self._session.default.frontend.emit(channel, terminal.answer(message, self._key))
            )
        else:
            self._front.submit(channel, message)

    async def _order_spares(self) -> None:
        if not self._orders:
            return
        order = {
            "home": str(self._store.home.path),
            "template": self._session.template,
            "count": self._settings.spares,
        }
        with self._orders, contextlib.suppress(OSError):
            self._orders.sendall(json.dumps(order).encode())
            await until_quiet(lambda: self._session.default.busy)

    async def _prepare_snapshots(self) -> None:
        """What the first snapshot needs is loaded once the first cell has had the host to itself."""
        await asyncio.sleep(1)
        for module in ("magics.handlers", "store.gc"):
            await asyncio.to_thread(importlib.import_module, f"zeish_kernel.{module}")
        await asyncio.to_thread(self._session.machine.driver.prepare_capture)

    def _announce(self) -> None:
        runtime, platform = self._session.runtime, self._session.machine.platform
        announce_emulation(runtime, platform.vmm)
        environment.announce_earlier_build(runtime, platform.image)

    def _progress(self, step: str) -> None:
        print(f"zeish: {printable(step)}", file=sys.stderr, flush=True)
        context = self._session.default
        self._loop.call_soon_threadsafe(lambda: context.say(step) if context.current else None)

    async def restart(self) -> bool:
        self.screen = Screen(self._settings.outputs)
        return await self._session.restart()

    def is_at_work(self) -> bool:
        return self._session.is_at_work

    def _settings_now(self) -> settings.Settings | None:
        """None if they can't be read, which the next relay will say."""
        try:
            now = self._load_settings([])
            environment.choose(self._store.home, Path.cwd(), now, lambda text: None)
            return now
        except (ZeishError, OSError):
            return None

    async def is_current(self) -> bool:
        now = self._settings_now()
        if not now or now.trait_values() != self._settings.trait_values():
            return False
        try:
            current = not upgraded_since(self._started) and await self._session.is_current()
        except (ZeishError, OSError):
            return False
        if current:  # otherwise the next relay will
            self._announce()
        return current

    async def shutdown(self, *, restart: bool) -> None:
        await self._front.close()
        await self._forwards.close()
        await self._session.shutdown(restart=restart, following=self._settings_now() if restart else None)
        await self._reach.close()
        if self._spares:
            await self._spares.close()
        self._store.close()


def upgraded_since(moment: float) -> bool:
    ours = (module for name, module in list(sys.modules.items()) if name.startswith("zeish_"))
    return any(os.stat(module.__file__).st_mtime > moment for module in ours if module.__file__)
