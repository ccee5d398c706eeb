"""What a guest is told, so that its pip, apt and TLS work as the host's do. None of it is secret."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeish_kernel.base import addresses
from zeish_kernel.base.home import Home
from zeish_kernel.network import host_files

if TYPE_CHECKING:
    from zeish_kernel.network.indexes import HostIndexes

LOCAL = "127.0.0.54"
PROXY_PORT = 13128
"""In the guest. Each index that needs a login has one of the ports after it."""
_PROXY = f"http://{LOCAL}:{PROXY_PORT}"
_BUNDLE = "/etc/zeish/ca.pem"
_FORMAT = 1


def variables(*, proxied: bool) -> dict[str, str]:
    env = dict.fromkeys(host_files.BUNDLE_VARIABLES, _BUNDLE)
    if proxied:
        lower = {"http_proxy": _PROXY, "https_proxy": _PROXY, "no_proxy": f"localhost,127.0.0.1,{LOCAL},::1"}
        env |= lower | {name.upper(): value for name, value in lower.items()}
    return env


def mirror_origin(number: int) -> str:
    return f"http://{LOCAL}:{PROXY_PORT + 1 + number}"


def order(host: HostIndexes, *, proxied: bool) -> dict[str, Any]:
    """The arguments of the guest's `network.configure`, but for the digest."""
    pip: dict[str, list[str]] = {"cert": [_BUNDLE], "trusted-host": list(host.trusted_hosts)}
    apt, mirrors = [f'Acquire::https::CaInfo "{_BUNDLE}";'], {}
    for index in host.indexes:
        url = index.url
        if index.login:
            url = url.replace(index.origin, mirror_origin(host.guarded.index(index)), 1)
        if index.option == "apt" and index.login:
            mirrors[index.url.rstrip("/")] = url.rstrip("/")
        elif index.option not in ("apt", "files"):
            pip.setdefault(index.option, []).append(url)
    if proxied:
        pip["proxy"] = [_PROXY]
        apt += [f'Acquire::{scheme}::Proxy "{_PROXY}";' for scheme in ("http", "https")]
        apt += [f'Acquire::http::Proxy::{LOCAL} "DIRECT";']
    lines = ["[global]", *(f"{option} = {' '.join(values)}" for option, values in pip.items() if values)]
    files = {
        "/etc/resolv.conf": "nameserver 127.0.0.53\noptions timeout:15\n",
        # The weakest of pip's files, so that the image's own still counts.
        "/etc/xdg/pip/pip.conf": "\n".join([*lines, ""]),
        "/etc/apt/apt.conf.d/40zeish-network": "\n".join([*apt, ""]),
    }
    return {"files": files, "authorities": host.authorities(), "mirrors": mirrors}


@dataclass(frozen=True)
class Summary:
    """What a wake needs to know. It is cached, since reading the host's settings takes slow imports."""

    digest: str
    mirrors: int
    """How many indexes need a login."""
    on_loopback: list[tuple[str, int]]
    """The other indexes that are on the host's loopback."""
    behind_proxy: bool
    authority_files: list[str]
    authority_stamps: list[list[str | int]]


def _note(home: Home) -> Path:
    key = sha256(f"{_FORMAT} {host_files.circumstances()}".encode()).hexdigest()[:24]
    return home.folder("cache") / f"network-{key}.json"


def cached(home: Home) -> Summary | None:
    try:
        found = Summary(**json.loads(_note(home).read_text()))
    except (OSError, ValueError, TypeError):
        return None
    return found if host_files.stamps([*map(Path, found.authority_files)]) == found.authority_stamps else None


def summarize(home: Home) -> Summary:
    from zeish_kernel.network import indexes

    note, host = _note(home), indexes.read()
    stamps = host_files.stamps(list(host.authority_files))
    digest = sha256(json.dumps(order(host, proxied=False)).encode()).hexdigest()[:24]
    on_loopback = []
    for index in host.indexes:
        name, port = index.endpoint
        ip = addresses.address("127.0.0.1" if name == "localhost" else name)
        if ip and ip.is_loopback and not index.login:
            on_loopback.append((str(ip), port))
    files = [*map(str, host.authority_files)]
    summary = Summary(digest, len(host.guarded), on_loopback, bool(host.proxies), files, stamps)
    with contextlib.suppress(OSError):  # a full disk
        (draft := note.with_suffix(f".{os.urandom(4).hex()}")).write_text(json.dumps(asdict(summary)))
        draft.replace(note)
    return summary
