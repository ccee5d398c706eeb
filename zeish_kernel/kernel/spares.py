"""Machines that are woken ahead of a start, so that it need only claim one.

Until then a spare has no workspace, none of anyone's variables, and a network that reaches nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import Tasks, log, to_the_end
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel import context
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.kernel import ask
from zeish_kernel.kernel.message import execute_request
from zeish_kernel.machine.machine import Machine
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Store

IDLE_SECONDS = 15 * 60
"""A spare that nobody claims for so long is stopped."""
_POLL_SECONDS = 0.1
# A new VMM faults in, or translates, all that a first cell touches.
_WARM_UP = ("display(1)", "print(1)")
_WARM_SECONDS = 20


async def until_quiet(is_busy: Callable[[], bool]) -> None:
    """Wait for a pause that is longer than a batch runner's between its cells."""
    quiet = 0.0
    while quiet < context.IDLE_SECONDS:
        await asyncio.sleep(_POLL_SECONDS)
        quiet = 0 if is_busy() else quiet + _POLL_SECONDS


@dataclass
class _Spare:
    template: str
    waking: asyncio.Task[Guest | None]
    expiry: asyncio.TimerHandle | None = None


class Spares:
    """Use it from one event loop, and `close` it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._spares: list[_Spare] = []
        self._tasks = Tasks()
        self._refilling: asyncio.Task[None] | None = None
        self._refills = 0
        self._turn = asyncio.Lock()

    def keep(self, template: str, count: int) -> None:
        """Have so many of the template with this id, and no others."""
        alike = [spare for spare in self._spares if spare.template == template][:count]
        for spare in [spare for spare in self._spares if spare not in alike]:
            self._drop(spare)
        while len(self._spares) < count:
            self._spares.append(spare := _Spare(template, self._tasks.spawn(self._wake(template))))
            spare.expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._drop, spare)

    def refill(self, template: str, count: int, is_busy: Callable[[], bool]) -> None:
        """`keep`, once a start has had the host to itself. The first may be the only one, so it waits for a pause."""

        async def later(is_first: bool) -> None:
            await until_quiet(lambda: is_first and is_busy())
            self.keep(template, count)

        self._refills += 1
        if self._refilling:
            self._refilling.cancel()
        self._refilling = self._tasks.spawn(later(self._refills == 1))

    async def claim(self, runtime: Runtime, template: Node) -> Guest | None:
        """A machine of the template, if there is one. It is then that runtime's, and the caller's to stop."""
        spare = next((spare for spare in self._spares if spare.template == template.id), None)
        if not spare:
            return None
        self._remove(spare)
        try:
            guest = await asyncio.shield(spare.waking)
            if guest and not guest.machine.died.done() and await guest.machine.network.follows_host():
                await guest.machine.hand_to(runtime)
                return guest
        except BaseException:
            self._tasks.spawn(self._stop(spare))
            raise
        self._tasks.spawn(self._stop(spare))
        return None

    async def _wake(self, template: str) -> Guest | None:
        store, machine = self.store, None
        try:
            async with self._turn:
                async with store.releasing(await store.acquire(store.pin, template)) as node:
                    nobodys = Settings(vmm=node.manifest.platform.vmm.name, network="none", workspace="none")
                    runtime = Runtime(store, nobodys, Path("/"), label="the next start")
                    machine = await Machine.start(runtime, node, role="spare")
                return await _warmed(Guest(machine))
        except BaseException as error:
            if machine:
                await to_the_end(machine.stop())
            if not isinstance(error, ZeishError | OSError):
                raise
            log.info("No spare was started, so the next start makes its own machine. %r", error)
            return None

    def _remove(self, spare: _Spare) -> None:
        self._spares.remove(spare)
        if spare.expiry:
            spare.expiry.cancel()

    def _drop(self, spare: _Spare) -> None:
        self._remove(spare)
        self._tasks.spawn(self._stop(spare))

    @staticmethod
    async def _stop(spare: _Spare) -> None:
        spare.waking.cancel()
        await asyncio.wait([spare.waking])
        with contextlib.suppress(asyncio.CancelledError):
            if guest := spare.waking.result():
                await guest.machine.stop()

    def clear(self) -> None:
        if self._refilling:
            self._refilling.cancel()
        self.keep("", 0)

    async def close(self) -> None:
        self.clear()
        await self._tasks.wait()


async def _warmed(guest: Guest) -> Guest:
    network = guest.machine.network
    # Its first identity takes a machine longest, and its owner gives it another.
    await guest.wake(
        {"reason": "new", "env": await network.open(), "cwd": "/home/user", "identity": "0" * 32}
    )
    await network.ready()
    await guest.machine.call("tree.rehearse")
    if kernel := guest.kernel:
        async with asyncio.timeout(patience(_WARM_SECONDS)):  # a claim waits for this
            for code in _WARM_UP:
                await ask(kernel, "shell", execute_request(code, store_history=False))
    return guest
