"""A server's limits, and how it shares its descriptors out so that it never runs out of them."""

from __future__ import annotations

import resource
from dataclasses import dataclass
from typing import Literal

from zeish_kernel.errors import HostError
from zeish_kernel.store.allowance import Allowance

MAX_JSON = 16 << 20
MAX_VALUES = 25_000
"""In a request's JSON."""
_OWN, _PER_MACHINE = 64, 28
"""Descriptors: the store's and the event loop's; and a machine's, with the second one that a restore starts."""
_LEAST_CONNECTIONS = 8
_MOST_CLIENTS = 8192


@dataclass(frozen=True)
class Descriptors:
    machines: int
    connections: int
    """Of each guest."""
    clients: int

    @classmethod
    def of(cls, limit: int, machines: int) -> Descriptors:
        """A quarter is for clients. The rest is split evenly among as many of the `machines` as it can serve."""
        clients = min((limit - _OWN) // 4, _MOST_CLIENTS)
        rest = limit - _OWN - clients
        if (machines := min(machines, rest // (_PER_MACHINE + _LEAST_CONNECTIONS))) < 1:
            raise HostError(f"A server can't run with {limit} open files", "raise `ulimit -Hn`")
        return cls(machines, min(Allowance.connections, rest // machines - _PER_MACHINE), clients)


def raise_open_files() -> int:
    """Returns the new limit."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


@dataclass(frozen=True)
class Limits:
    descriptors: Descriptors
    memory: int
    """Of one machine."""
    vcpus: int
    message: int
    requests_per_second: int
    token_seconds: int
    kernel_seconds: float
    """How long a remote kernel waits for its client."""
    pauses_on_stop: bool
    public_traffic: Literal["asked", "default", "never"]

    @property
    def machines(self) -> int:
        return self.descriptors.machines
