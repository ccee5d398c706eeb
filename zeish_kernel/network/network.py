"""One machine's network. A wake pays for one small message: all else waits for the guest's first use."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING, Any

from zeish_kernel.base.addresses import Endpoint
from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import GuestError, ZeishError
from zeish_kernel.indexes import host as indexes
from zeish_kernel.indexes.host import HostIndexes
from zeish_kernel.link import Channel, Reply
from zeish_kernel.network import checks, guest_setup
from zeish_kernel.network.attachment import AttachedMachine
from zeish_kernel.network.policy import Policy
from zeish_kernel.network.secrets import addresses as secret_addresses
from zeish_kernel.settings.secrets import LOOPBACK

if TYPE_CHECKING:
    from zeish_kernel.network.service import NetworkService

_MAX_EVENT = 4096
_SHOWN = 20


class Network:
    """The policy is today's setting. Nothing of it is kept in a snapshot, or taken from the guest."""

    _host: HostIndexes
    _own: str
    _host_digest: str

    def __init__(self, machine: AttachedMachine, policy: Policy) -> None:
        self.machine = machine
        self.policy = policy
        self.listeners: list[Endpoint] = []
        """Where the guest listens on its loopback for the host. The service has this very list."""
        self.was_explained = False
        """The user has been told what the policy has to do with a failed connection."""
        self._no_route = ""
        self._service: NetworkService | None = None
        self._greeting: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        machine.runtime.networks.add(self)

    @property
    def routed(self) -> bool:
        return not self._no_route

    @property
    def _proxied(self) -> bool:
        return not self.routed or bool(self._host.proxies)

    @property
    def _digest(self) -> str:
        return f"{self._host_digest}{'-proxied' * self._proxied}"

    async def open(self) -> dict[str, str]:
        """Queue the guest's first message, to travel with the link's hello. Returns its variables."""
        machine = self.machine
        if lack := checks.lack(machine.launcher.support):
            self._no_route = lack.cause
            if not self.policy.closed:
                machine.announce(f"From kernels here, {checks.only_proxy(lack.cause)}. {lack.cure}")
        elif not machine.launcher.tap:
            self._no_route = "this machine was first started on a host that gave it no network card"
        if self.listeners:  # it is open already, as a spare's is
            return guest_setup.variables(proxied=self._proxied)
        self._host, self._own, self._host_digest = await self._read_host()
        self._list_listeners()
        channel = machine.open("network", _MAX_EVENT)
        await channel.send({"routed": self.routed, "doors": self.listeners})
        machine.tasks.spawn(self._listen(channel))
        return guest_setup.variables(proxied=self._proxied)

    async def _read_host(self) -> tuple[HostIndexes, str, str]:
        return await asyncio.to_thread(guest_setup.read_host, self.machine.runtime.authority)

    def _list_listeners(self) -> None:
        first = indexes.PROXY_PORT
        self.listeners[:] = [(indexes.LOCAL, first + step) for step in range(1 + len(self._host.guarded))]
        self.listeners += self.policy.loopback()
        if self.policy.internet:
            self.listeners += guest_setup.on_loopback(self._host)
        sites = secret_addresses.sites(self.machine.runtime.settings.secrets)
        self.listeners += [secret_addresses.listener(site) for site in sites if site.name not in LOOPBACK]

    async def change(self, policy: Policy) -> None:
        """The host enforces it before the guest is told, so a guest that won't hear gains nothing."""
        self.policy = policy
        if self._service:
            await self._service.follow(policy)
        await self.follow_secrets()

    async def follow_secrets(self) -> None:
        if not (before := set(self.listeners)):  # it hasn't been opened yet
            return
        self._list_listeners()
        if set(self.listeners) != before:
            try:
                await self.machine.call("network.listen", {"doors": self.listeners})
            except ZeishError as error:
                self.machine.runtime.notify(f"The host's ports open at the next restore ({error!s:.200}).")

    async def follows_host(self) -> bool:
        """Whether the host's indexes, proxies and authorities are still what this machine was given."""
        return await self._read_host() == (self._host, self._own, self._host_digest)

    async def ready(self) -> None:
        """Once the link is up, bring the guest's files up to date. They usually are."""
        waits: list[asyncio.Future[Any]] = [self._greeting, self.machine.died]
        await asyncio.wait(waits, timeout=patience(120), return_when=asyncio.FIRST_COMPLETED)
        if self.machine.died.done():
            raise self.machine.died.result()
        try:
            if not self._greeting.done():
                raise GuestError("it didn't answer")
            if self._greeting.result().data.get("digest") != self._digest:
                await self._configure()
        except GuestError as error:  # such as a full disk, which must not keep a user from a snapshot
            self.machine.runtime.notify(f"The guest's network settings weren't updated ({error!s:.200}).")

    async def _configure(self) -> None:
        order = await asyncio.to_thread(guest_setup.order, self._host, self._own, proxied=self._proxied)
        await self.machine.call("network.configure", {**order, "digest": self._digest})

    async def _listen(self, channel: Channel) -> None:
        with channel, contextlib.suppress(GuestError):  # a guest that breaks this loses only its own network
            async for event in channel:
                if event.data.get("op") == "ready" and not self._greeting.done():
                    self._greeting.set_result(event)
                    if not event.data.get("used") or self.machine.role != "kernel":
                        continue
                    event = Reply({"op": "gateway"}, [])  # it will probably be wanted again
                if not self._service:
                    host = await asyncio.to_thread(indexes.read)
                    from zeish_kernel.network.service import NetworkService

                    self._service = NetworkService(
                        self.machine, channel, host, self.policy, self.listeners, self.routed, self._fall_back
                    )
                await self._service.handle(event)
        if not self._greeting.done():
            self._greeting.set_result(Reply({}, []))

    async def _fall_back(self, cause: str) -> None:
        """The gateway failed, so send pip and apt through the proxy."""
        self._no_route = cause
        if not self.policy.closed:
            self.machine.runtime.notify(f"From this machine, {checks.only_proxy(cause)}: run `zeish doctor`.")
        await self._configure()

    def describe(self) -> str:
        asked = ", ".join(self.machine.runtime.settings.network)
        return (
            asked if self.routed or self.policy.closed else f"{asked} ({checks.only_proxy(self._no_route)})"
        )

    def refused(self) -> dict[str, float]:
        """The latest names and addresses that the policy kept the guest from, and when. It may block."""
        return self._service.refusals() if self._service else {}

    def refusals(self) -> str:
        found = list(self.refused())
        return ", ".join(found[-_SHOWN:]) + (f", and {len(found) - _SHOWN} more" if found[_SHOWN:] else "")

    async def stop(self) -> None:
        self.machine.runtime.networks.discard(self)
        if self._service:
            await self._service.stop()
