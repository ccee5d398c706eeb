"""E2B's ways to state a network policy, as our `network` and `secrets` settings."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from zeish_kernel.api.exceptions import InvalidArgumentException, translated
from zeish_kernel.errors import SettingsError
from zeish_kernel.settings import Settings

ALL_TRAFFIC = "0.0.0.0/0"


def _entries(selector: Any, rules: Any) -> list[str]:
    if callable(selector):
        selector = selector(SimpleNamespace(all_traffic=ALL_TRAFFIC, rules=rules or {}))
    if not isinstance(selector, list | tuple | None):
        raise InvalidArgumentException("`allow_out` and `deny_out` are lists of addresses and names.")
    return list(selector or ())


def setting(network: Any, allow_internet_access: bool | None) -> Any:
    """The `network` setting that means the same, or None to leave it. What we can't enforce raises."""
    if not isinstance(network, Mapping):
        if network is None:
            return {None: None, True: "internet", False: "none"}[allow_internet_access]
        if allow_internet_access is False and "internet" in network:
            raise InvalidArgumentException(
                "`network` lists the internet and `allow_internet_access` denies it."
            )
        return network
    for name, value in network.items():
        if value and name not in ("allow_out", "deny_out", "rules"):
            raise InvalidArgumentException(
                f"The network option `{name}` can't be enforced here",
                "use `allow_out`, `deny_out` and `rules`",
            )
    allowed, denied = (
        _entries(network.get(name), network.get("rules")) for name in ("allow_out", "deny_out")
    )
    if denied and ALL_TRAFFIC not in denied:
        raise InvalidArgumentException(
            "Single addresses can't be denied here", f"deny {ALL_TRAFFIC!r}, and list the rest in `allow_out`"
        )
    # As a listed range, "everything" would admit the host's private networks too.
    allowed = ["internet" if entry == ALL_TRAFFIC else entry for entry in allowed]
    if allowed or denied or allow_internet_access is False:
        return allowed or "none"
    return setting(None, allow_internet_access)


def entries(network: Any, allow_internet_access: bool | None) -> list[str] | None:
    """The same, as a list."""
    if (value := setting(network, allow_internet_access)) is None:
        return None
    try:
        return list(Settings(network=value).network)
    except SettingsError as error:
        raise translated(error) from None


def rules(network: Any) -> dict[str, Any]:
    """A secret for each header that the `rules` set at each host."""
    found = {}
    try:
        for host, listed in ((network.get("rules") if isinstance(network, Mapping) else None) or {}).items():
            for rule in listed:
                transform = rule.get("transform") or {}
                if rule.keys() - {"transform"} or transform.keys() - {"headers"}:
                    raise TypeError
                for header, value in (transform.get("headers") or {}).items():
                    found[f"{header.lower()}@{host}"] = {"hosts": [host], "header": header, "value": value}
    except (AttributeError, TypeError):
        raise InvalidArgumentException(
            "The network's `rules` can't be read",
            'give each host a list of {"transform": {"headers": {...}}}',
        ) from None
    return found
