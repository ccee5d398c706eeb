"""The policy of the HTTP(S) proxy that a guest reaches over the link, which needs no tap."""

import socket

from zeish_kernel.base.addresses import show
from zeish_kernel.base.proxy.routes import Route, upstream_for
from zeish_kernel.indexes.host import HostIndexes
from zeish_kernel.network.judge import Judge


async def route(judge: Judge, host: HostIndexes, scheme: str, name: str, port: int) -> Route:
    """The addresses that the `network` setting admits, and the company's proxy if that leads there."""
    name = name.removesuffix(".")
    upstream = upstream_for(host.proxies, scheme, name, port)
    try:
        addresses = await judge.admit(name, port)
    except socket.gaierror:
        if not upstream:
            raise
        # Behind such a proxy, outside names often don't resolve here. Then only the name can be judged.
        policy = judge.policy
        entries = (entry for entry in policy.entries if "." in name or not entry.is_public)
        listed = any(entry.names(name) and entry.port in (None, port) for entry in entries)
        if not (listed or (name, port) in policy.indexes or (policy.internet and "." in name)):
            raise judge.refuse(show(name, port)) from None
        return Route([], upstream)
    return Route(addresses, None if addresses[0].is_loopback else upstream)
