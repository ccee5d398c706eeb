"""Serves what a guest asks of its network: lookups, connections over the link, and a gateway."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from ipaddress import ip_address

from zeish_kernel.base.addresses import Address, Endpoint
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.proxy.forwarding import forward
from zeish_kernel.base.proxy.messages import Refused, explaining, read_request
from zeish_kernel.base.proxy.routes import Route
from zeish_kernel.base.proxy.streams import PIECE, Client, dial, join
from zeish_kernel.errors import GuestError, HostError
from zeish_kernel.indexes.host import LOCAL, PROXY_PORT, HostIndexes
from zeish_kernel.link import Channel, Reply
from zeish_kernel.network import dns, proxy
from zeish_kernel.network.attachment import AttachedMachine
from zeish_kernel.network.egress import Egress
from zeish_kernel.network.guest_setup import on_loopback
from zeish_kernel.network.judge import Judge
from zeish_kernel.network.policy import Policy
from zeish_kernel.network.secrets.addresses import listener, sites
from zeish_kernel.network.streams import GuestStream
from zeish_kernel.settings.secrets import Site

MAX_LOOKUPS = 8


class NetworkService:
    def __init__(
        self,
        machine: AttachedMachine,
        channel: Channel,
        host: HostIndexes,
        policy: Policy,
        listeners: list[Endpoint],
        routed: bool,
        fall_back: Callable[[str], Awaitable[None]],
    ) -> None:
        """`fall_back` is told why a gateway was lost."""
        self._machine = machine
        self._channel = channel
        self._host = host
        self._indexes = [index.endpoint for index in host.indexes]
        self._policy = policy.with_indexes(self._indexes)
        self._judge = Judge(self._policy)
        self._listeners = listeners
        self._routed = routed
        self._fall_back = fall_back
        self._egress: Egress | None = None
        self._gateway: asyncio.Task[None] | None = None
        self._connections: set[asyncio.Task[None]] = set()
        self._lookups = asyncio.Semaphore(MAX_LOOKUPS)

    async def follow(self, policy: Policy) -> None:
        """The filter cuts what the network's new policy doesn't admit. Connections over the link all end."""
        self._policy = policy.with_indexes(self._indexes)
        if self._gateway:
            await asyncio.shield(self._gateway)
        self._judge.follow(self._policy)
        for connection in self._connections:
            connection.cancel()
        if self._gateway and self._egress:
            self._gateway = self._machine.tasks.spawn(self._start_gateway())
            await asyncio.shield(self._gateway)

    async def handle(self, event: Reply) -> None:
        """An event that makes no sense is ignored."""
        op, spawn = event.data.get("op"), self._machine.tasks.spawn
        if op == "gateway":
            self._want_gateway()
        elif op == "lookup" and (question := dns.Question.parse(b"".join(event.blobs))):
            await self._lookups.acquire()
            spawn(self._look_up(question, event.data.get("client")))
        elif op == "connection" and type(number := event.data.get("number")) is int:
            named = (one for one in self._listeners if list(one) == event.data.get("door"))
            most = self._machine.runtime.allowance.connections
            if (found := next(named, None)) and len(self._connections) < most:
                self._connections.add(carrying := spawn(self._carry(number, found)))
                carrying.add_done_callback(self._connections.discard)
            else:
                await self._channel.send({"op": "busy", "number": number})

    def _want_gateway(self) -> None:
        if self._routed and not self._gateway:
            self._gateway = self._machine.tasks.spawn(self._start_gateway())

    async def _start_gateway(self) -> None:
        policy = self._judge.policy
        # A restored program may hold a listed name's address already, and never ask again.
        names = {entry.target for entry in policy.entries if isinstance(entry.target, str)}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience(2)):
                await asyncio.gather(*(self._addresses(name) for name in names if name[0] != "*"))
        try:
            if self._egress and (self._egress.slirp or policy.closed):
                return await self._egress.refresh()
            self._egress = self._egress or Egress(self._machine.launcher.network_namespace, self._judge)
            await self._egress.start()
        except (HostError, OSError) as error:
            return await self._lose_gateway(error)
        self._machine.tasks.spawn(self._watch(self._egress))

    async def _watch(self, egress: Egress) -> None:
        if egress.slirp:
            await asyncio.shield(egress.slirp.exited)
            if self._egress:
                await self._lose_gateway(HostError("slirp4netns ended"))

    async def _lose_gateway(self, error: Exception) -> None:
        await self.stop()
        cause = error.summary if isinstance(error, HostError) else str(error)
        with contextlib.suppress(GuestError):
            await self._fall_back(cause or "its set-up timed out")
            await self._channel.send({"op": "unrouted"})

    async def _addresses(self, name: str) -> tuple[int, list[Address]]:
        try:
            return dns.OK, await self._judge.look_up(name)
        except Refused:
            return dns.NO_SUCH_NAME, []
        except OSError as error:
            absent = error.errno in (socket.EAI_NONAME, socket.EAI_NODATA)
            return dns.NO_SUCH_NAME if absent else dns.FAILED, []

    async def _look_up(self, question: dns.Question, client: object) -> None:
        try:
            code, addresses = (
                await self._addresses(question.name) if question.wants_addresses else (dns.OK, [])
            )
            if not all(ip.is_loopback for ip in addresses):
                # The answer waits for the way there, so that no connection's timeout has to.
                self._want_gateway()
                if self._gateway:
                    await asyncio.shield(self._gateway)
                try:
                    if self._egress:
                        await self._egress.refresh()
                except (HostError, OSError) as error:
                    await self._lose_gateway(error)
            if ours := [listener(site)[0] for site in self._sites() if site.has(question.name)] * bool(
                addresses
            ):
                # A port that is no secret's is refused there, and programs then try the next. They'd prefer IPv6.
                addresses = [
                    *map(ip_address, dict.fromkeys(ours)),
                    *(ip for ip in addresses if ip.version == 4),
                ]
            with contextlib.suppress(GuestError):
                await self._channel.send({"op": "answer", "client": client}, question.answer(code, addresses))
        finally:
            self._lookups.release()

    async def _carry(self, number: int, endpoint: Endpoint) -> None:
        channel = self._machine.open("network.connection", 2 * PIECE)
        with channel, contextlib.suppress(OSError, GuestError):  # either side may hang up at any time
            await channel.send({"number": number})
            await self._serve(GuestStream(channel), *endpoint)
            channel.close()

    def _sites(self) -> list[Site]:
        return sites(self._machine.runtime.settings.secrets)

    async def _route(self, scheme: str, name: str, port: int) -> Route:
        return await proxy.route(self._judge, self._host, scheme, name, port)

    async def _route_of_proxy(self, scheme: str, name: str, port: int) -> Route:
        route, name = await self._route(scheme, name, port), name.removesuffix(".")
        if any(site.port == port and site.has(name) for site in self._sites()):
            return route._replace(open=partial(self._open, Site(name, port)))
        return route

    async def _open(self, site: Site, guest: Client) -> None:
        from zeish_kernel.network.secrets import exchanges

        await exchanges.serve(guest, site, self._machine.runtime, self._host, self._route)

    async def _serve(self, guest: GuestStream, address: str, port: int) -> None:
        if site := next((site for site in self._sites() if listener(site) == (address, port)), None):
            await self._open(site, guest)
        elif address != LOCAL:
            if (address, port) in (
                *self._policy.loopback(),
                *on_loopback(self._host) * self._policy.internet,
            ):
                await join(guest, await dial([address], port))
        elif port == PROXY_PORT:
            await forward(guest, self._route_of_proxy)
        elif 0 <= (number := port - PROXY_PORT - 1) < len(guarded := self._host.guarded):
            from zeish_kernel.indexes import serving

            async with explaining(guest):
                await serving.serve(
                    self._host, guarded[number], self._route, guest, await read_request(guest)
                )

    def refusals(self) -> dict[str, float]:
        egress = self._egress
        return {**self._judge.refusals, **(egress.refusals() if egress else {})}

    async def stop(self) -> None:
        egress, self._egress = self._egress, None
        if egress:
            await egress.stop()
