"""Applies a policy to the names and addresses that one guest asks for, and remembers what it refused."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from zeish_kernel.base.addresses import Address, address, is_name, show
from zeish_kernel.base.proxy.messages import Refused
from zeish_kernel.network.policy import Policy

MAX_REFUSALS = 32
_MAX_GRANTS = 4096


def own_addresses() -> set[Address]:
    """The host's addresses. One may be public, and is still no part of the internet."""
    table = Path("/proc/net/fib_trie").read_text()
    found = {
        ipaddress.ip_address(ip) for ip in re.findall(r"-- (\S+)\n(?:\s+/.*\n)*?\s+/32 host LOCAL", table)
    }
    with contextlib.suppress(FileNotFoundError):
        lines = Path("/proc/net/if_inet6").read_text().splitlines()
        found |= {ipaddress.IPv6Address(bytes.fromhex(line[:32])) for line in lines}
    return found


class Judge:
    def __init__(self, policy: Policy) -> None:
        self.refusals: dict[str, float] = {}
        """The latest, oldest first, each with its time."""
        # Its own threads, so that a guest's slow names hold up no snapshot, and no other guest's.
        self._resolver = ThreadPoolExecutor(8, thread_name_prefix="zeish-resolver")
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        """Judge by this policy from now on. What names opened under the last is closed."""
        self.policy = policy
        self.granted: dict[tuple[Address, int | None], None] = {}
        """What names have opened so far, for the packet filter."""
        for host, _ in policy.indexes:
            if ip := address(host):
                self._learn(host, ip, set())

    def refuse(self, what: str) -> Refused:
        self.refusals.pop(what, None)
        self.refusals[what] = time.time()
        if len(self.refusals) > MAX_REFUSALS:
            del self.refusals[next(iter(self.refusals))]
        return Refused(f"The `network` setting doesn't admit {what}")

    async def look_up(self, name: str) -> list[Address]:
        """The addresses of a name on which anything is open. Raises Refused, or socket.gaierror."""
        found, own = await self._resolve(name, name), own_addresses()
        for ip in found:
            self._learn(name, ip, own)
        if admitted := [ip for ip in found if self.policy.ports(name, ip, own)]:
            return admitted
        raise self.refuse(name)

    async def admit(self, host: str, port: int) -> list[Address]:
        """Where to connect for a name or an address. It isn't looked up again, so it can't move meanwhile."""
        literal = address(host)
        found = [literal] if literal else await self._resolve(host, show(host, port))
        name, own = str(literal or host), own_addresses()
        if admitted := [ip for ip in found if self.policy.admits(name, ip, port, own)]:
            return admitted
        raise self.refuse(show(name, port))

    async def _resolve(self, name: str, shown: str) -> list[Address]:
        # This also keeps out the numeric forms, such as 0x7f.1, that the C library would take for addresses.
        if not is_name(name):
            raise self.refuse("a malformed name")
        if not self.policy.may_look_up(name):
            raise self.refuse(shown)
        records = await asyncio.get_running_loop().run_in_executor(
            self._resolver, socket.getaddrinfo, name, None, 0, socket.SOCK_STREAM
        )
        return list(dict.fromkeys(ip for record in records if (ip := address(str(record[4][0])))))

    def _learn(self, name: str, ip: Address, own: set[Address]) -> None:
        for port in self.policy.grants(name, ip, own):
            self.granted[ip, port] = None
            if len(self.granted) > _MAX_GRANTS:
                del self.granted[next(iter(self.granted))]
