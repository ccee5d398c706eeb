"""A policy as an nftables ruleset, for the namespace between a guest's tap and slirp4netns."""

import ipaddress
from collections.abc import Collection, Iterator

from zeish_kernel.base.addresses import NOT_PUBLIC_4, NOT_PUBLIC_6, Address
from zeish_kernel.network.policy import Policy, Range
from zeish_kernel.vmm.layout import TAP

TABLE = "inet zeish"
UPLINK = "out0"
INSIDE_4, INSIDE_6 = "198.19.254.0/24", "fd00::/64"
"""The guest's, the gateway's and slirp4netns's addresses. The last has an alias for the host among them."""

_NEIGHBOURS = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept"
REMEMBERED = 3600
"""How many seconds the filter remembers a refusal."""
_SEEN = f"flags dynamic, timeout; timeout {REMEMBERED}s; size 256;"

FRAME = f"""
table {TABLE} {{
    set refused4 {{ type ipv4_addr . inet_service; {_SEEN} }}
    set refused6 {{ type ipv6_addr . inet_service; {_SEEN} }}
    chain refuse {{
        meta l4proto {{ tcp, udp }} update @refused4 {{ ip daddr . th dport }}
        meta l4proto {{ tcp, udp }} update @refused6 {{ ip6 daddr . th dport }}
        meta l4proto tcp reject with tcp reset
        reject with icmpx type admin-prohibited
    }}
    chain judge {{
    }}
    chain through {{
        type filter hook forward priority 0; policy drop;
        iifname "{UPLINK}" oifname "{TAP}" accept
        ip daddr {{ {INSIDE_4}, 0.0.0.0/8, 127.0.0.0/8 }} goto refuse
        ip6 daddr {{ {INSIDE_6}, ::/64 }} goto refuse
        oifname "{UPLINK}" jump judge
        goto refuse
    }}
    chain inward {{
        type filter hook input priority 0; policy drop;
        {_NEIGHBOURS}
        iifname "{TAP}" goto refuse
    }}
    chain outward {{
        type filter hook output priority 0; policy drop;
        icmpv6 type nd-redirect drop
        oifname "{TAP}" accept
        {_NEIGHBOURS}
    }}
}}
"""
"""What never changes. Alone it refuses everything, a VMM's own packets included."""


def judge(policy: Policy, granted: Collection[tuple[Address, int | None]], own: Collection[Address]) -> str:
    """Commands that replace what is admitted, in one step. Only numbers enter them, and never a name."""
    rules = (f"add rule {TABLE} judge {rule}\n" for rule in _rules(policy, granted, own))
    return "".join([f"flush chain {TABLE} judge\n", *rules])


def _rules(
    policy: Policy, granted: Collection[tuple[Address, int | None]], own: Collection[Address]
) -> Iterator[str]:
    opened: list[tuple[Range, int | None]] = [(ipaddress.ip_network(ip), port) for ip, port in granted]
    ranges = [(entry.target, entry) for entry in policy.entries if not isinstance(entry.target, str)]
    opened += [(target, entry.port) for target, entry in ranges if not entry.is_public]
    yield from (f"{_match(*one)} accept" for one in opened)
    public = [
        (target.version, f"{_match(target, entry.port)} ") for target, entry in ranges if entry.is_public
    ]
    if public := [(4, ""), (6, "")] if policy.internet else public:
        yield from sorted(f"{_field(ip.version)} {ip} return" for ip in own)
    for version, match in public:
        others = ", ".join(NOT_PUBLIC_4 if version == 4 else NOT_PUBLIC_6)
        yield f"{match}{_field(version)} != {{ {others} }} accept"


def _match(target: Range, port: int | None) -> str:
    ports = "" if port is None else f" meta l4proto {{ tcp, udp }} th dport {port}"
    return f"{_field(target.version)} {target.network_address}/{target.prefixlen}{ports}"


def _field(version: int) -> str:
    return "ip daddr" if version == 4 else "ip6 daddr"
