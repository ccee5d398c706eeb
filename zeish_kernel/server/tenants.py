"""A server's tenants: a host for each, on one store and under one limit of machines."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Iterator

from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import holders, try_lock
from zeish_kernel.base.tasks import Tasks, as_error, log, to_the_end
from zeish_kernel.errors import HostError, SettingsError
from zeish_kernel.kernel import upkeep
from zeish_kernel.kernel.spares import Spares
from zeish_kernel.server.keys import DEFAULT_TENANT, KeyFile, Quota, Roster, folder_of
from zeish_kernel.server.limits import Limits
from zeish_kernel.server.policy import ServerHost, Shared
from zeish_kernel.settings import Settings
from zeish_kernel.store.store import Store


@contextlib.contextmanager
def sole_server(home: Home, name: str) -> Iterator[None]:
    """Two of one name would have each other's tenants."""
    path = folder_of(home, name) / "lock"
    with path.open("ab") as lock:
        if not try_lock(lock.fileno()):
            others = ", ".join(pid for pid in holders([path]) if pid != str(os.getpid())) or "unknown"
            raise HostError(
                f"A server named {name} is running on {home.path} already (process {others})",
                "give this one another --name, or add a tenant to that one with `zeish keys add TENANT`",
            )
        yield


class Tenants:
    def __init__(self, home: Home, name: str, base: Settings, limits: Limits, own_key: str) -> None:
        """`own_key` is ZEISH_API_KEY, or empty."""
        self.folder = folder_of(home, name)
        self._file = KeyFile(self.folder)
        self._version, self._roster = self._file.version(), self._file.read()
        store = Store(home, lazy=True)
        self._shared = Shared(name, base, limits, own_key, store, Spares(store), self.quota)
        self.hosts = self._shared.hosts
        self._tasks, self._stop = Tasks(), threading.Event()

    @property
    def roster(self) -> Roster:
        """As the file has it now. While that can't be read, the last that could."""
        if (version := self._file.version()) != self._version:
            self._version = version
            before = self._keyed()
            try:
                self._roster = self._file.read()
            except (SettingsError, OSError) as error:
                log.warning("The keys stay as they were. %s", error)
            for tenant in before - self._keyed():
                self._tasks.spawn(self.host(tenant).put_away())
        return self._roster

    def _keyed(self) -> set[str]:
        return {key.tenant for key in self._roster.keys.values()} | (
            {DEFAULT_TENANT} if self._shared.own_key else set()
        )

    def active(self) -> list[ServerHost]:
        """Those of the tenants that have a key."""
        _ = self.roster
        return [*map(self.host, sorted(self._keyed()))]

    def quota(self, tenant: str) -> Quota:
        return self.roster.tenants.get(tenant) or Quota()

    def host(self, tenant: str) -> ServerHost:
        if tenant not in self.hosts:
            self.hosts[tenant] = ServerHost(self._shared, tenant)
        return self.hosts[tenant]

    def start(self) -> None:
        self._tasks.spawn(self._wake_all())
        self._tasks.spawn(self._do_chores())

    async def _wake_all(self) -> None:
        """What the last server paused as it stopped. A request for one needn't wait for its place in this line.

        One that went back waits for a request: its timeout must not end it before its user has heard of that.
        """
        due = [
            (host, record.info.sandbox_id)
            for host in self.active()
            for record in await asyncio.to_thread(host.paused.all)
            if record.seconds_left is not None and not record.woken
        ]

        async def work() -> None:
            while due:
                host, sandbox_id = due.pop()
                try:
                    await host.wake_if_due(sandbox_id)
                except Exception as error:
                    log.warning("Sandbox %s stays paused. %s", sandbox_id, as_error(error))

        async with asyncio.TaskGroup() as group:
            for _ in os.sched_getaffinity(0):
                group.create_task(work())

    async def _do_chores(self) -> None:
        await asyncio.sleep(upkeep.CHORES_AFTER)
        while True:
            try:
                await to_the_end(asyncio.to_thread(upkeep.age, self._shared.store, self._stop))
            except Exception as error:
                log.warning("Old snapshots weren't compressed. %s", as_error(error))
            await asyncio.sleep(upkeep.CHORES_EVERY)

    async def close(self) -> None:
        self._stop.set()
        await self._tasks.cancel()
        await asyncio.gather(*(host.end_all() for host in list(self.hosts.values())))
        await self._shared.spares.close()
        self._shared.store.close()
