"""What a guest is told, so that its pip, apt and TLS work as the host's do. None of it is secret."""

from __future__ import annotations

import json
from hashlib import sha256
from typing import Any

from zeish_kernel.base import addresses
from zeish_kernel.base.addresses import Endpoint
from zeish_kernel.network import host_files, indexes
from zeish_kernel.network.indexes import HostIndexes

LOCAL = "127.0.0.54"
PROXY_PORT = 13128
"""In the guest. Each index that needs a login has one of the ports after it."""
_PROXY = f"http://{LOCAL}:{PROXY_PORT}"
_BUNDLE = "/etc/zeish/ca.pem"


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


def read_host() -> tuple[HostIndexes, str]:
    """With a digest of what a guest is told of it."""
    host = indexes.read()
    return host, sha256(json.dumps(order(host, proxied=False)).encode()).hexdigest()[:24]


def on_loopback(host: HostIndexes) -> list[Endpoint]:
    """The indexes there that need no login."""
    found = []
    for index in host.indexes:
        name, port = index.endpoint
        ip = addresses.address("127.0.0.1" if name == "localhost" else name)
        if ip and ip.is_loopback and not index.login:
            found.append((str(ip), port))
    return found
