"""A program that makes a VMM's namespace a router: `python gateway.py PYROUTE2_FOLDER TAP [UPLINK]`.

It runs inside that namespace, once the filter is there, and again if an uplink comes later.
The addresses are those that the guest and
slirp4netns expect. There is no NAT, and so no table of connections for a guest to fill.
"""

import os
import socket
import sys
from typing import Any

_MAC = "06:00:0a:00:02:02"
_MTU = 9000
_GUEST_6 = "fd00::15"
_ADVERTISEMENT = 136


def _tune(values: dict[str, int]) -> None:
    for name, value in values.items():
        with open(f"/proc/sys/net/{name}", "w") as file:
            file.write(str(value))


def _advertise(uplink: int) -> None:
    """libslirp learns a neighbour from an advertisement's source and not its target, so proxy NDP won't do."""
    with socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as raw:
        raw.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        raw.bind((_GUEST_6, 0))
        message = bytes([_ADVERTISEMENT, *bytes(7)]) + socket.inet_pton(socket.AF_INET6, _GUEST_6)
        raw.sendto(message, ("ff02::1", 0, 0, uplink))


def _connect(route: Any, tap: int, uplink: int | None, ipv6: bool) -> None:
    if uplink:
        route.link("set", index=uplink, mtu=_MTU, state="up")
        route.addr("replace", index=uplink, address="198.19.254.100", prefixlen=24)
        route.route("replace", dst="0.0.0.0/0", gateway="198.19.254.2")
    if uplink and ipv6:
        route.addr("replace", index=uplink, address="fd00::100", prefixlen=64)
        route.route("replace", family=socket.AF_INET6, dst="::/0", gateway="fd00::2")
        # So as not to wait for the multicast route that Linux adds once it notices the carrier.
        route.route("replace", family=socket.AF_INET6, dst="ff02::1/128", oif=uplink)
        _advertise(uplink)
    route.link("set", index=tap, address=_MAC, mtu=_MTU, state="up")
    # With no uplink, a packet still needs a route to get as far as the filter, which notes and refuses it.
    if not uplink:
        route.route("replace", dst="0.0.0.0/0", oif=tap, scope=253)
    if ipv6:
        route.route("replace", family=socket.AF_INET6, dst=f"{_GUEST_6}/128" if uplink else "::/0", oif=tap)
    # These come last: the guest holds its packets until the gateway answers.
    route.addr("replace", index=tap, address="198.19.254.129", prefixlen=30)
    if ipv6:
        route.addr("replace", index=tap, address="fe80::1", prefixlen=64)


def main() -> None:
    folder, tap, *uplink = sys.argv[1:]
    sys.path.append(folder)
    from pyroute2 import IPRoute

    ipv6 = os.path.exists("/proc/sys/net/ipv6")
    _tune({"ipv4/ip_forward": 1, "ipv4/icmp_ratelimit": 0, "ipv4/conf/all/accept_source_route": 0})
    for device in ("all", tap, *uplink):
        _tune({f"ipv4/conf/{device}/send_redirects": 0})
        if ipv6:
            _tune({f"ipv6/conf/{device}/accept_dad": 0, f"ipv6/conf/{device}/disable_ipv6": 0})
    if ipv6:
        _tune({"ipv6/conf/all/forwarding": 1, "ipv6/ip_nonlocal_bind": 1, "ipv6/icmp/ratelimit": 0})
    # slirp4netns takes the guest for a neighbour of its own, so the uplink answers for it.
    for device in uplink:
        _tune({f"ipv4/conf/{device}/proxy_arp": 1, f"ipv4/neigh/{device}/proxy_delay": 0})
    with IPRoute() as route:
        _connect(route, socket.if_nametoindex(tap), next(map(socket.if_nametoindex, uplink), None), ipv6)


if __name__ == "__main__":
    main()
