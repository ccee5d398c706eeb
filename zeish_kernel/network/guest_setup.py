"""What a guest is told, so that its pip, apt and TLS work as the host's do. None of it is secret."""

from __future__ import annotations

import json
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from zeish_kernel.base import addresses, authorities, own_authority
from zeish_kernel.base.addresses import Endpoint
from zeish_kernel.indexes.host import LOCAL, PROXY_PORT, HostIndexes, read

_PROXY = f"http://{LOCAL}:{PROXY_PORT}"
_BUNDLE = "/etc/zeish/ca.pem"


def variables(*, proxied: bool) -> dict[str, str]:
    env = dict.fromkeys((*authorities.VARIABLES, "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"), _BUNDLE)
    if proxied:
        lower = {"http_proxy": _PROXY, "https_proxy": _PROXY, "no_proxy": f"localhost,127.0.0.1,{LOCAL},::1"}
        env |= lower | {name.upper(): value for name, value in lower.items()}
    return env


def order(host: HostIndexes, own: str, *, proxied: bool) -> dict[str, Any]:
    """The arguments of the guest's `network.configure`, but for the digest. `own` is our authority's certificate."""
    pip, apt = {"cert": [_BUNDLE], **host.pip_options()}, [f'Acquire::https::CaInfo "{_BUNDLE}";']
    mirrors = {each.recorded: host.address(each).rstrip("/") for each in host.guarded if each.option == "apt"}
    if proxied:
        pip["proxy"] = [_PROXY]
        apt += [f'Acquire::{scheme}::Proxy "{_PROXY}";' for scheme in ("http", "https")]
        apt += [f'Acquire::http::Proxy::{LOCAL} "DIRECT";']
    lines = ["[global]", *(f"{option} = {' '.join(values)}" for option, values in pip.items())]
    files = {
        "/etc/resolv.conf": "nameserver 127.0.0.53\noptions timeout:15\n",
        # The weakest of pip's files, so that the image's own still counts.
        "/etc/xdg/pip/pip.conf": "\n".join([*lines, ""]),
        "/etc/apt/apt.conf.d/40zeish-network": "\n".join([*apt, ""]),
        "/usr/local/share/ca-certificates/zeish.crt": own,
    }
    return {"files": files, "authorities": host.authorities() + own, "own": own, "mirrors": mirrors}


def read_host(authority: Callable[[], str]) -> tuple[HostIndexes, str, str]:
    """With our authority's certificate, and a digest of what a guest is told of both."""
    host, own = read(), own_authority.certificate(authority())
    return host, own, sha256(json.dumps(order(host, own, proxied=False)).encode()).hexdigest()[:24]


def on_loopback(host: HostIndexes) -> list[Endpoint]:
    """The indexes there that aren't guarded."""
    found = []
    for index in host.indexes:
        name, port = index.endpoint
        ip = addresses.address("127.0.0.1" if name == "localhost" else name)
        if ip and ip.is_loopback and not index.is_guarded:
            found.append((str(ip), port))
    return found
