"""A build's only way out: an HTTP proxy to public addresses and the host's package mirrors."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial

from zeish_kernel.base.addresses import Address, address, endpoint, is_public
from zeish_kernel.base.progress import Progress
from zeish_kernel.base.proxy.listening import serving
from zeish_kernel.base.proxy.messages import Refused, Request
from zeish_kernel.base.proxy.routes import Route, upstream_for
from zeish_kernel.base.proxy.streams import Client
from zeish_kernel.indexes import serving as guarded
from zeish_kernel.indexes.host import HostIndexes
from zeish_kernel.indexes.index import Index

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
narrowed: ContextVar[Callable[[str, int], Awaitable[object]] | None] = ContextVar("narrowed", default=None)
"""A caller's own check of each host and port, which may raise Refused."""


class Proxy:
    """The policy for a build's steps. The host's indexes are admitted whatever their address."""

    def __init__(self, host: HostIndexes, progress: Progress) -> None:
        self._host = host
        self._mirrors = {index.endpoint for index in host.indexes}
        self._progress = progress
        self._check = narrowed.get()

    def serve(self, listener: socket.socket) -> AbstractContextManager[None]:
        """Answer on `listener`. At the end every connection is cut."""
        return serving(listener, self.route)

    async def route(self, scheme: str, host: str, port: int) -> Route:
        def stands_for(index: Index) -> bool:
            names = self._host.local_origin(index), *[index.recorded] * index.is_disguised
            return (host, port) in map(endpoint, names)

        if self._check:
            await self._check(host, port)
        if indexes := list(filter(stands_for, self._host.guarded)):
            return Route([], answer=partial(self._answer, indexes))
        upstream = upstream_for(self._host.proxies, scheme, host, port)
        try:
            records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except socket.gaierror:
            if not upstream:
                raise
            # Behind a company's proxy, names often don't resolve here, and that proxy judges them.
            return Route([], upstream)
        addresses = [ip for record in records if (ip := address(str(record[4][0])))]
        if (host, port) not in self._mirrors:
            addresses = list(dict.fromkeys(map(_unwrapped, addresses)))
            if not all(is_public(ip) and not _is_own(ip) for ip in addresses):
                refusal = f"Refused {host!r}, port {port}: it is neither public nor a package mirror."
                self._progress(refusal)
                raise Refused(refusal)
        return Route(addresses, upstream)

    async def _answer(self, indexes: list[Index], client: Client, request: Request) -> None:
        index = next((index for index in indexes if request.target.startswith(f"{index.path}/")), indexes[0])
        await guarded.serve(self._host, index, self.route, client, request)


def _unwrapped(ip: Address) -> Address:
    """A DNS64 resolver gives each IPv4 address a twin, which isn't public and would get its name refused."""
    return ipaddress.IPv4Address(ip.packed[12:]) if ip in _NAT64 else ip


def _is_own(ip: Address) -> bool:
    """Only an address of this host can be bound."""
    try:
        with socket.socket(
            socket.AF_INET if ip.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM
        ) as trial:
            trial.bind((str(ip), 0))
    except OSError:
        return False
    return True
