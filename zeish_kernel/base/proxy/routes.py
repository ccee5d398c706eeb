"""What a proxy asks of its user's policy."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple
from urllib.request import proxy_bypass

from zeish_kernel.base.addresses import Address
from zeish_kernel.base.proxy.messages import Request
from zeish_kernel.base.proxy.streams import Client


class Route(NamedTuple):
    """The way to a server that the policy admits."""

    addresses: Sequence[Address]
    """The very ones that were judged. The name isn't looked up again, so it can't move meanwhile."""
    upstream: str | None = None
    """The URL of the company's proxy, if the way leads through that. It may hold a login."""
    answer: Callable[[Client, Request], Awaitable[None]] | None = None
    """Stands in for the server."""
    open: Callable[[Client], Awaitable[None]] | None = None
    """Stands in for the other end of a tunnel."""


Router = Callable[[str, str, int], Awaitable[Route]]
"""Takes a scheme, a host and a port. It raises Refused, or OSError if the host doesn't resolve."""


def upstream_for(proxies: Mapping[str, str], scheme: str, host: str, port: int) -> str | None:
    """The one of the company's proxies, by scheme, that leads there, unless `no_proxy` names the host."""
    proxy = proxies.get(scheme)
    if not proxy or proxy_bypass(f"{host}:{port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
