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
_PUBLIC = "public:"
_FORMS = "use `internet`, `none`, or entries such as db.corp:5432, *.example.com, 192.0.2.0/24 or [2001:db8::1]:443"


@dataclass(frozen=True)
class Entry:
    """A name, `*.` and a name, or a range. With no port it admits all."""

    target: str | Range
    port: int | None = None
    is_public: bool = False
    """It admits only those of its addresses that `internet` does."""

    @property
    def on_loopback(self) -> bool:
        return self.target == "localhost" if isinstance(self.target, str) else self.target.is_loopback

    def names(self, name: str) -> bool:
        target = self.target
        return isinstance(target, str) and (name.endswith(target[1:]) if target[0] == "*" else name == target)

    def covers(self, other: Entry) -> bool:
        """Whether its target and its port take in the other's."""
        ours, theirs = self.target, other.target
        if self.port not in (None, other.port) or self.on_loopback != other.on_loopback:
            return False
        if isinstance(theirs, str):
            return self.names(theirs)
        return not isinstance(ours, str) and theirs[0] in ours and theirs[-1] in ours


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

    def narrowed(self, entries: Sequence[str]) -> tuple[str, ...]:
        """Entries that admit no more than these, nor than this policy. Raises SettingsError for one outside it."""
        Policy.parse(entries)
        return tuple(self._narrowed(entry.strip().lower()) for entry in entries)

    def _narrowed(self, word: str) -> str:
        if word == "none" or (word == "internet" and self.internet):
            return word
        if word != "internet":
            entry = _entry(word)
            wider = [one for one in self.entries if one.covers(entry)]
            if any(not one.is_public for one in wider):
                return word
            is_private = not isinstance(entry.target, str) and not is_public(entry.target[0])
            if wider or (self.internet and not entry.on_loopback and not is_private):
                return word if entry.is_public else _PUBLIC + word
        raise SettingsError(f"The server's `network` setting doesn't admit {word!r:.100}")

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
            elif not entry.is_public:
                fits = not within(ip, _NEVER_BY_NAME)
            else:
                fits = is_public(ip) and ip not in own
            if fits:
                yield entry.port

    def ports(self, name: str, ip: Address, own: Collection[Address] = ()) -> set[int | None]:
        """All that is open on an address that was asked for as `name`. `own` are the host's addresses."""
        ports, on_internet = set(self.grants(name, ip, own)), is_public(ip) and ip not in own
        if self.internet and on_internet:
            ports.add(None)
        for entry in self.entries:
            if isinstance(entry.target, str):
                if entry.on_loopback and str(ip) in ("127.0.0.1", "::1"):
                    ports.add(entry.port)
            # A wide range, such as 0.0.0.0/0, doesn't take in the loopback.
            elif ip in entry.target and not ip.is_unspecified and entry.on_loopback == ip.is_loopback:
                ports |= {entry.port} if on_internet or not entry.is_public else set()
        return ports

    def admits(self, name: str, ip: Address, port: int, own: Collection[Address] = ()) -> bool:
        return bool(self.ports(name, ip, own) & {None, port})


def _entry(word: str) -> Entry:
    def refuse(cure: str) -> SettingsError:
        return SettingsError(f"`network` can't hold {word!r:.100}", cure)

    only_public = word.startswith(_PUBLIC) and not word.removeprefix(_PUBLIC).isdecimal()
    place = word.removeprefix(_PUBLIC) if only_public else word
    if "://" in word:
        raise refuse("give the host and its port, such as example.com:443, and no URL")
    parts = re.fullmatch(r"\[(.+)\](?::([0-9]{1,9}))?", place) or re.fullmatch(r"([^:]+):([0-9]{1,9})", place)
    host, port = (parts[1], parts[2] and int(parts[2])) if parts else (place, None)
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
    is_wildcard = isinstance(target, str) and target[0] == "*"
    entry = Entry(target, None if port is None else int(port), only_public or is_wildcard)
    if entry.on_loopback and only_public:
        raise refuse("the loopback has no public address")
    if entry.on_loopback and entry.port is None:
        raise refuse("the host's loopback is opened a port at a time, as in localhost:5432")
    return entry
