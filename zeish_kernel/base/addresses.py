"""IP addresses and endpoints: reading them, writing them, and telling the internet's from the rest."""

import ipaddress
import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address
from urllib.parse import urlsplit

Address = IPv4Address | IPv6Address
Endpoint = tuple[str, int]

# From IANA's registries of special-purpose addresses. The packet filter is made from these same lists.
NOT_PUBLIC_4 = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
    *("192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15"),
    *("198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3"),
    "168.63.129.16/32",  # Azure's host agent
)
# All but global unicast; and in that, the ranges that wrap an IPv4 address or are for documentation.
NOT_PUBLIC_6 = ("::/3", "4000::/2", "8000::/1", "2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20")
_LABEL = r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?"
_NAME = rf"({_LABEL}\.)*(?!(\d+|0x[0-9a-f]*)$){_LABEL}"


def is_name(text: str) -> bool:
    return len(text) <= 253 and bool(re.fullmatch(_NAME, text))


def address(text: str) -> Address | None:
    """An IP address in its plain form, so that ::ffff:10.0.0.1 is judged as 10.0.0.1."""
    try:
        found = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return (found.ipv4_mapped if isinstance(found, IPv6Address) else None) or found


def within(ip: Address, ranges: Sequence[str]) -> bool:
    return any(ip in ipaddress.ip_network(each) for each in ranges if (":" in each) == (ip.version == 6))


def is_public(ip: Address) -> bool:
    """Whether it is in no special range. It may still be one of this host's own."""
    return not within(ip, (*NOT_PUBLIC_4, *NOT_PUBLIC_6))


def endpoint(url: str) -> Endpoint:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def show(host: object, port: int) -> str:
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
