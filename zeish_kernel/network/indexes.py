"""The package indexes that the host is configured with, and their logins, which stay on the host."""

from __future__ import annotations

import configparser
import contextlib
import netrc
import os
import re
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from zeish_kernel.base.addresses import Endpoint, endpoint
from zeish_kernel.base.text import host_setting
from zeish_kernel.images.debian import mirrors
from zeish_kernel.network import host_files

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class Index:
    option: str
    """pip's name for its role, `apt`, or `files` for where pip's default index keeps its files."""
    url: str
    """Without the login."""
    login: tuple[str, str] | None = field(default=None, repr=False)

    @property
    def endpoint(self) -> Endpoint:
        return endpoint(self.url)

    @property
    def origin(self) -> str:
        return "{}://{}".format(*urlsplit(self.url)[:2])


@dataclass(frozen=True)
class HostIndexes:
    indexes: tuple[Index, ...]
    trusted_hosts: tuple[str, ...]
    authority_files: tuple[Path, ...]
    proxies: dict[str, str] = field(repr=False)
    """The company's own proxy for each scheme. Its URL may hold a login."""

    @property
    def guarded(self) -> list[Index]:
        return [index for index in self.indexes if index.login]

    def authorities(self) -> str:
        """The certificates that the host trusts, and no key that shares a file with them."""
        found = (pem for file in self.authority_files for pem in _CERTIFICATE.findall(host_setting(file)))
        return "".join(f"{pem}\n" for pem in dict.fromkeys(found))


def read() -> HostIndexes:
    pip = _pip_settings()
    urls = [
        (option, url)
        for option in ("index-url", "extra-index-url", "find-links")
        for url in pip.get(option, "").split()
    ]
    if not pip.get("index-url"):
        from pip._internal.models.index import PyPI

        urls += [("files", PyPI.simple_url), ("files", f"https://{PyPI.file_storage_domain}/")]
    urls += [("apt", url) for url in mirrors.configured()]
    indexes = []
    for option, url in dict.fromkeys(urls):
        with contextlib.suppress(ValueError):  # pip and apt can't use such a URL either
            if url.startswith(("http://", "https://")) and endpoint(url)[0]:
                indexes.append(Index(option, mirrors.without_login(url), _login(option, url)))
    proxies = {name: url for name, url in urllib.request.getproxies().items() if name in ("http", "https")}
    if pip.get("proxy"):
        proxies = {"http": pip["proxy"], "https": pip["proxy"], **proxies}
    files = [*host_files.bundles(), *([Path(pip["cert"]).expanduser()] if pip.get("cert") else [])]
    return HostIndexes(tuple(indexes), tuple(pip.get("trusted-host", "").split()), tuple(files), proxies)


def _pip_settings() -> dict[str, str]:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for file in host_files.pip():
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
        pattern = r"machine\s+(?:\w+://)?(\S+)\s+login\s+(\S+)\s+password\s+(\S+)"
        for file in host_files.apt_logins():
            for place, user, password in re.findall(pattern, re.sub(r"(?m)^\s*#.*", "", host_setting(file))):
                host, _, path = place.partition("/")
                if host in (parts.hostname, parts.netloc) and f"{parts.path}/".startswith(f"/{path}"):
                    return user, password
    elif option != "files":
        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            if entry := netrc.netrc(host_files.netrc()).hosts.get(parts.hostname or ""):
                return entry[0], entry[2] or ""
    return None
