"""The settings that pass between a client and a server, and the SDK's defaults."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

from zeish_kernel.errors import SettingsError
from zeish_kernel.settings import Settings, secrets

SDK_DEFAULTS = {"memory": "2G", "vcpus": 1, "workspace": "none", "magics": False, "autosnapshot": "off"}
DEFAULT_SERVER = "api"
"""The name of a server that is given none."""
SHARED = (
    "image",
    "language",
    "memory",
    "vcpus",
    "disk",
    "preload",
    "network",
    "envs",
    "secrets",
    "magics",
    "autosnapshot",
    "resume",
    "hibernate_after",
)
"""All that a client may choose. The rest would reach the server's own files, or other clients' snapshots."""


def for_server(chosen: Settings, defaults: Mapping[str, Any], given: Collection[str] = ()) -> dict[str, Any]:
    """What a client has chosen. Variables that `envs` and `secrets` name are read here, on the client."""
    usual = Settings(**defaults)
    values = {
        name: getattr(chosen, name)
        for name in chosen.trait_names()
        if name in given or (name in SHARED and getattr(chosen, name) != getattr(usual, name))
    }
    values.pop("env_file", None)  # its entries are among `envs`
    if "envs" in values:
        values["envs"] = [f"{name}={value}" for name, value in chosen.variables().items()]
    if "secrets" in values:
        values["secrets"] = secrets.table(chosen.secrets, values=True)
    return values


def server_address(url: str | None = None, key: str | None = None) -> tuple[str, str] | None:
    """The API's root and its key. With no URL everything is local, whatever key there is."""
    url, key = (
        (url or os.environ.get("ZEISH_API_URL", "")).strip(),
        key or os.environ.get("ZEISH_API_KEY", ""),
    )
    if not url:
        return None
    if not url.startswith(("http://", "https://")):
        raise SettingsError(f"ZEISH_API_URL is {url!r}", "give the address with its http:// or https://")
    if not (key := key.strip()) or not key.isascii() or not key.isprintable():
        raise SettingsError("ZEISH_API_URL is set with no usable ZEISH_API_KEY", "set it to the server's key")
    return url.rstrip("/").removesuffix("/api/v1") + "/api/v1", key
