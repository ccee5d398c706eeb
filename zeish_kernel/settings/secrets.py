"""The `secrets` setting: values that stay on the host, and the hosts that may get each. No message here quotes one."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, NamedTuple

from zeish_kernel.base.addresses import is_name

SHORTEST, LONGEST = 8, 16 << 10
PLACEHOLDER = "zeish-placeholder-"
LOOPBACK = ("localhost", "127.0.0.1")
_MOST, _MOST_HOSTS = 64, 32
_EXAMPLE = 'as in { OPENAI_API_KEY = ["api.openai.com"] }'
_FRAMING = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding")
_PUBLIC_HEADER = re.compile(r"content-.*|accept.*|user-agent|origin|referer|cache-control|.*-(version|beta)")


class Site(NamedTuple):
    name: str
    """It may start with `*.`."""
    port: int

    @classmethod
    def parse(cls, text: str) -> Site:
        name, _, port = text.strip().lower().partition(":")
        name = LOOPBACK[0] if name in LOOPBACK else name.removesuffix(".")
        is_whole = bool(port) if name in LOOPBACK else "." in name.removeprefix("*.")
        if not (
            is_whole
            and is_name(name.removeprefix("*."))
            and re.fullmatch(r"([1-9][0-9]{0,4})?", port)
            and int(port or 0) < 1 << 16
        ):
            raise ValueError(
                "give each host as api.example.com, *.example.com, example.com:8443 or localhost:8000, "
                "and no URL or address"
            )
        return cls(name, int(port or 443))

    def has(self, name: str) -> bool:
        if self.name[0] == "*":
            return name.endswith(self.name[1:]) and is_name(name)
        return name in (LOOPBACK if self.name in LOOPBACK else [self.name])

    def __str__(self) -> str:
        return self.name if self.port == 443 and self.name not in LOOPBACK else f"{self.name}:{self.port}"


@dataclass(frozen=True)
class Secret:
    name: str
    sites: tuple[Site, ...]
    value: str = field(default="", repr=False)
    """Empty until it has been looked up, and in what a pause has stored."""
    is_given: bool = False
    """Its value comes with it, and from no variable."""
    header: str = ""
    """With one, every request gets that header, and the guest no variable."""

    @property
    def placeholder(self) -> str:
        """It follows from the name alone, so any snapshot's still holds. None is the start of another."""
        word = re.sub(r"\W", "-", self.name)
        return f"{PLACEHOLDER}{word}-{sha256(self.name.encode()).hexdigest()[:8]}"

    @property
    def credential(self) -> str:
        """What no reply and no variable may hold. A header's value may start with its scheme, or be no secret."""
        if not self.header:
            return self.value
        last = re.sub(r"(?i)^(bearer|basic|token) +", "", self.value)
        return "" if len(last) < SHORTEST or _PUBLIC_HEADER.fullmatch(self.header.lower()) else last

    def goes_to(self, name: str, port: int) -> bool:
        return any(site.port == port and site.has(name) for site in self.sites)

    def with_value(self, value: object) -> Secret:
        text, least = value.strip() if isinstance(value, str) else "", 1 if self.header else SHORTEST
        if not (text.isascii() and text.isprintable() and least <= len(text) <= LONGEST):
            raise ValueError(
                f"the value of {self.name} must be one line of {least} to {LONGEST:,} ASCII characters, "
                "so that it fits a header and can be told from other text"
            )
        return replace(self, value=text)


def _one(name: object, entry: Any) -> Secret:
    entry = dict(entry) if isinstance(entry, Mapping) else {"hosts": entry}
    hosts, header = entry.get("hosts"), entry.get("header", "")
    if not isinstance(name, str) or not re.fullmatch(
        r"[!-~]{1,400}" if header else r"(?a)(?!\d)\w{1,200}", name
    ):
        raise ValueError(f"name each by its variable, {_EXAMPLE}")
    hosts = [hosts] if isinstance(hosts, str) else hosts
    if entry.keys() - {"hosts", "value", "header"} or not (
        isinstance(hosts, list | tuple)
        and 0 < len(hosts) <= _MOST_HOSTS
        and all(type(h) is str for h in hosts)
    ):
        raise ValueError(
            f'give {name} 1 to {_MOST_HOSTS} hosts, as a list or as {{"value": ..., "hosts": [...]}}'
        )
    if header and not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", str(header), re.ASCII) and _may_set(str(header))):
        raise ValueError(f"{name} names a header that can't be set")
    secret = Secret(name, tuple(dict.fromkeys(map(Site.parse, hosts))), "", "value" in entry, str(header))
    return secret if entry.get("value") is None else secret.with_value(entry["value"])


def _may_set(header: str) -> bool:
    return header.lower() not in _FRAMING


def read(value: Any) -> tuple[Secret, ...]:
    """A table; or as text, a JSON object or NAME=HOST between commas. Raises ValueError with the cure."""
    if isinstance(value, tuple) and all(isinstance(one, Secret) for one in value):
        return value
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("write NAME=HOST between commas, or a JSON object") from None
    elif isinstance(value, str):
        pairs, value = [word.partition("=") for word in value.split(",") if word.strip()], {}
        for name, _, host in pairs:
            value.setdefault(name.strip(), []).append(host)
    if not isinstance(value, Mapping) or len(value) > _MOST:
        raise ValueError(f"give up to {_MOST} names, each with its hosts, {_EXAMPLE}")
    return tuple(_one(name, entry) for name, entry in value.items())


def _value_in(entries: Iterable[str], name: str) -> str:
    values = (entry.partition("=")[2] for entry in entries if entry.startswith(f"{name}="))
    return ["", *(value for value in values if PLACEHOLDER not in value)][-1]


def found(secret: Secret, entries: Iterable[str], arguments: Iterable[str] = ()) -> Secret:
    """With a value, if it takes one: from the `envs` that are `arguments`, the host's variable, or other `entries`."""
    if secret.is_given or secret.value:
        return secret
    if value := _value_in(arguments, secret.name):
        return replace(secret.with_value(value), is_given=True)
    value = os.environ.get(secret.name) or _value_in(entries, secret.name)
    return secret.with_value(value) if value else secret


def table(secrets: Iterable[Secret], *, values: bool) -> dict[str, dict[str, Any]]:
    """What `read` takes. Without `values` it can be stored, and says which must be given again."""
    return {
        secret.name: {
            "hosts": list(map(str, secret.sites)),
            **({"header": secret.header} if secret.header else {}),
            **({"value": (values and secret.value) or None} if values or secret.is_given else {}),
        }
        for secret in secrets
    }


def changed(secrets: Iterable[Secret], changes: Mapping[str, Any]) -> tuple[Secret, ...]:
    """Each change is what the setting takes for one, a new value alone, or None to withdraw it."""
    by_name = {secret.name: secret for secret in secrets}
    for name, change in changes.items():
        if change is None:
            by_name.pop(name, None)
        elif not isinstance(change, str):
            by_name[name] = _one(name, change)
        elif name in by_name:
            by_name[name] = replace(by_name[name].with_value(change), is_given=True)
        else:
            raise ValueError('give a new secret as {"value": ..., "hosts": [...]}')
    if len(by_name) > _MOST:
        raise ValueError(f"withdraw some, as {_MOST} are the limit")
    return tuple(by_name.values())


def masked(text: str, secrets: Iterable[Secret]) -> str:
    for secret in sorted(secrets, key=lambda secret: -len(secret.credential)):
        text = text.replace(secret.credential, secret.placeholder) if secret.credential else text
    return text
