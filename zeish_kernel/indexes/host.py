"""All that the host is configured with for packages: indexes, logins, authorities and proxies."""

from __future__ import annotations

import configparser
import contextlib
import netrc
import os
import sys
import urllib.request
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from zeish_kernel.base import authorities
from zeish_kernel.base.addresses import endpoint, without_login
from zeish_kernel.base.text import host_setting
from zeish_kernel.indexes import apt
from zeish_kernel.indexes.index import PIP_OPTIONS, Index

LOCAL = "127.0.0.54"
PROXY_PORT = 13128
"""A guest's proxy. Each guarded index has one of the ports after it, in a guest and in a build."""


@dataclass(frozen=True)
class HostIndexes:
    indexes: tuple[Index, ...]
    trusted_hosts: tuple[str, ...]
    authority_files: tuple[Path, ...]
    proxies: dict[str, str] = field(repr=False)
    """The company's own proxy for each scheme. Its URL may hold a login."""

    @property
    def guarded(self) -> list[Index]:
        return [index for index in self.indexes if index.is_guarded]

    def local_origin(self, index: Index) -> str:
        return f"http://{LOCAL}:{PROXY_PORT + 1 + self.guarded.index(index)}"

    def address(self, index: Index) -> str:
        """The URL by which a guest or a build reaches it."""
        return self.local_origin(index) + index.path if index.is_guarded else index.url

    def disguised(self, url: str) -> str:
        """The same for any URL, which may lie under a guarded index."""
        for index in sorted(self.guarded, key=lambda index: -len(index.url)):
            if f"{without_login(url)}/".startswith(f"{(top := index.url.rstrip('/'))}/"):
                return self.address(index).rstrip("/") + without_login(url).removeprefix(top)
        return url

    def pip_options(self) -> dict[str, list[str]]:
        """With no secret in them."""
        options = {"trusted-host": list(self.trusted_hosts)}
        for index in self.indexes:
            if index.option in PIP_OPTIONS:
                options.setdefault(index.option, []).append(self.address(index))
        return {name: values for name, values in options.items() if values}

    def authorities(self) -> str:
        return authorities.read(self.authority_files)


def read(more: Iterable[tuple[str, str]] = ()) -> HostIndexes:
    """`more` are further indexes, each an option and a URL."""
    pip = _pip_settings()
    urls = [(option, url) for option in PIP_OPTIONS for url in pip.get(option, "").split()]
    if not pip.get("index-url"):
        urls += [("files", url) for url in pips_own()]
    indexes = []
    for option, url in dict.fromkeys([*urls, *(("apt", url) for url in apt.urls()), *more]):
        with contextlib.suppress(ValueError):  # pip and apt can't use such a URL either
            if url.startswith(("http://", "https://")) and endpoint(url)[0]:
                indexes.append(Index(option, without_login(url), _login(option, url)))
    proxies = {name: url for name, url in urllib.request.getproxies().items() if name in ("http", "https")}
    if pip.get("proxy"):
        proxies = {"http": pip["proxy"], "https": pip["proxy"], **proxies}
    files = [*authorities.files(), *([Path(os.path.expanduser(pip["cert"]))] if pip.get("cert") else [])]
    return HostIndexes(tuple(indexes), tuple(pip.get("trusted-host", "").split()), tuple(files), proxies)


def pips_own() -> tuple[str, str]:
    """pip's default index, and where that keeps its files."""
    from pip._internal.models.index import PyPI

    return PyPI.simple_url, f"https://{PyPI.file_storage_domain}/"


def pip_files() -> list[Path]:
    """In pip's own order, the strongest last."""
    if (chosen := os.environ.get("PIP_CONFIG_FILE")) == os.devnull:
        return []
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    files = [*(Path(folder, "pip/pip.conf") for folder in shared), Path("/etc/pip.conf")]
    if not (chosen and os.path.exists(chosen)):
        config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        files += [Path.home() / ".pip/pip.conf", Path(config, "pip/pip.conf")]
    return [*files, Path(sys.prefix, "pip.conf"), *([Path(chosen)] if chosen else [])]


def _pip_settings() -> dict[str, str]:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for file in pip_files():
        parser = configparser.RawConfigParser()
        with contextlib.suppress(configparser.Error):
            parser.read_string(host_setting(file))
            for name in sections.keys() & parser.sections():
                sections[name].update((key.replace("_", "-"), value) for key, value in parser.items(name))
    variables = {
        name[4:].lower().replace("_", "-"): value
        for name, value in os.environ.items()
        if name.startswith("PIP_") and value
    }
    return {**sections["global"], **sections["install"], **variables}


def _login(option: str, url: str) -> tuple[str, str] | None:
    parts = urlsplit(url)
    if parts.username is not None:
        return unquote(parts.username), unquote(parts.password or "")
    if option == "apt":
        return apt.login(url)
    if option != "files":
        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            file = os.environ.get("NETRC") or Path.home() / ".netrc"
            if entry := netrc.netrc(file).hosts.get(parts.hostname or ""):
                return entry[0], entry[2] or ""
    return None
