"""The `network` setting: which names may be looked up, and which addresses reached. It does no I/O."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from ipaddress import IPv4Network, IPv6Network

from zeish_kernel.base.addresses import Address, Endpoint, address, is_name, is_public, within
from zeish_kernel.errors import SettingsError

Range = IPv4Network | IPv6Network

# A name's owner can point it anywhere, so no name but `localhost` admits these.
_NEVER_BY_NAME = (
    *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3", "168.63.129.16/32", "100.100.100.200/32"),
    *("::/96", "fe80::/10", "ff00::/8", "fd00:ec2::/32"),
)
_FORMS = "use `internet`, `none`, or entries such as db.corp:5432, *.example.com, 192.0.2.0/24 or [2001:db8::1]:443"


@dataclass(frozen=True)
class Entry:
    """A name, `*.` and a name, or a range. With no port it admits all."""

    target: str | Range
    port: int | None = None

    @property
    def on_loopback(self) -> bool:
        return self.target == "localhost" if isinstance(self.target, str) else self.target.is_loopback

    def names(self, name: str) -> bool:
        target = self.target
        return isinstance(target, str) and (name.endswith(target[1:]) if target[0] == "*" else name == target)


@dataclass(frozen=True)
class Policy:
    internet: bool = False
    entries: tuple[Entry, ...] = ()
    indexes: frozenset[Endpoint] = frozenset()
    """The host's package indexes, which come with `internet`."""

    @classmethod
    def parse(cls, entries: Sequence[str]) -> Policy:
        """Raises SettingsError for an entry that can't be enforced."""
        words = [entry.strip().lower() for entry in entries]
        if "none" in words and len(words) > 1:
            raise SettingsError("In `network`, `none` stands alone", "remove it, or the other entries")
        listed = (word for word in words if word not in ("internet", "none"))
        return cls("internet" in words, tuple(map(_entry, listed)))

    def with_indexes(self, indexes: Collection[Endpoint]) -> Policy:
        return replace(self, indexes=frozenset(indexes)) if self.internet else self

    @property
    def closed(self) -> bool:
        return not self.internet and not self.entries

    def loopback(self) -> list[Endpoint]:
        """The listed ports of the host's loopback."""
        return [
            ("127.0.0.1" if isinstance(entry.target, str) else str(entry.target[0]), entry.port)
            for entry in self.entries
            if entry.on_loopback and entry.port
        ]

    def may_look_up(self, name: str) -> bool:
        """A question to a name server is a message to the name's owner, so a list bounds these too."""
        return self.internet or any(entry.names(name) for entry in self.entries)

    def grants(self, name: str, ip: Address, own: Collection[Address] = ()) -> Iterator[int | None]:
        """The ports, None for all, that open on an address because `name` resolved to it."""
        for host, port in self.indexes:
            if host == name and (ip.is_loopback or not within(ip, _NEVER_BY_NAME)):
                yield port
        for entry in self.entries:
            if not entry.names(name):
                continue
            if entry.on_loopback:
                fits = ip.is_loopback
            elif entry.target == name:
                fits = not within(ip, _NEVER_BY_NAME)
            else:
                fits = is_public(ip) and ip not in own
            if fits:
                yield entry.port

    def ports(self, name: str, ip: Address, own: Collection[Address] = ()) -> set[int | None]:
        """All that is open on an address that was asked for as `name`. `own` are the host's addresses."""
        ports = set(self.grants(name, ip, own))
        if self.internet and is_public(ip) and ip not in own:
            ports.add(None)
        for entry in self.entries:
            if isinstance(entry.target, str):
                if entry.on_loopback and str(ip) in ("127.0.0.1", "::1"):
                    ports.add(entry.port)
            # A wide range, such as 0.0.0.0/0, doesn't take in the loopback.
            elif ip in entry.target and not ip.is_unspecified and entry.on_loopback == ip.is_loopback:
                ports.add(entry.port)
        return ports

    def admits(self, name: str, ip: Address, port: int, own: Collection[Address] = ()) -> bool:
        return bool(self.ports(name, ip, own) & {None, port})


def _entry(word: str) -> Entry:
    def refuse(cure: str) -> SettingsError:
        return SettingsError(f"`network` can't hold {word!r:.100}", cure)

    if "://" in word:
        raise refuse("give the host and its port, such as example.com:443, and no URL")
    parts = re.fullmatch(r"\[(.+)\](?::([0-9]{1,9}))?", word) or re.fullmatch(r"([^:]+):([0-9]{1,9})", word)
    host, port = (parts[1], parts[2] and int(parts[2])) if parts else (word, None)
    if port is not None and not 1 <= int(port) <= 65535:
        raise refuse("give a port from 1 to 65535")
    target: str | Range
    try:
        target = ipaddress.ip_network(address(host) or host, strict=False)
    except ValueError:
        target = host.removesuffix(".")
        if not target.isascii():
            raise refuse("write the name in its ASCII form, which starts with xn--") from None
        if not is_name(target.removeprefix("*.")):
            raise refuse(_FORMS) from None
    entry = Entry(target, None if port is None else int(port))
    if entry.on_loopback and entry.port is None:
        raise refuse("the host's loopback is opened a port at a time, as in localhost:5432")
    return entry
