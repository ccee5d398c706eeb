"""The guest's side of its network card, and the files that point pip and apt where the host's point."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import socket
import struct
import subprocess
from typing import Any

CARD = "eth0"
GATEWAYS = {socket.AF_INET: "198.19.254.129", socket.AF_INET6: "fe80::1"}
_ADDRESSING = f"""
link set {CARD} mtu 9000 up
address add 198.19.254.130/30 dev {CARD}
route add default via {GATEWAYS[socket.AF_INET]}
-6 address add fd00::15/128 dev {CARD}
-6 route add default via {GATEWAYS[socket.AF_INET6]} dev {CARD}
"""
_RECORD = "/etc/zeish/network.json"
_BUNDLE = "/etc/zeish/ca.pem"
_IMAGE_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem")
_RTM_DELNEIGH, _REQUEST, _NDA_DST = 29, 1, 1


def _tune(name: str, value: int) -> None:
    with contextlib.suppress(OSError), open(f"/proc/sys/net/{name}", "w") as file:
        file.write(str(value))


def raise_card() -> None:
    """Give the card its address. It then sends nothing until a program does."""
    for name, value in (("accept_ra", 0), ("accept_dad", 0), ("addr_gen_mode", 1)):
        _tune(f"ipv6/conf/{CARD}/{name}", value)
    for family in ("ipv4", "ipv6"):
        # Linux tells us when it starts to look for the gateway, which is the host's cue to bring one up.
        _tune(f"{family}/neigh/{CARD}/app_solicit", 1)
        _tune(f"{family}/neigh/{CARD}/retrans_time_ms", 50)
    for line in _ADDRESSING.strip().splitlines():
        subprocess.run(["/run/zeish/busybox", "ip", *line.split()], check=False)


def await_gateway(expected: bool) -> None:
    """Have packets wait a minute for the gateway, or fail at once."""
    for family in ("ipv4", "ipv6"):
        _tune(f"{family}/neigh/{CARD}/mcast_solicit", 1200 if expected else 0)


def forget_gateway(netlink: socket.socket) -> None:
    card = socket.if_nametoindex(CARD)
    for family, gateway in GATEWAYS.items():
        packed = socket.inet_pton(family, gateway)
        body = struct.pack("BxxxiHBBHH", family, card, 0, 0, 0, 4 + len(packed), _NDA_DST) + packed
        netlink.send(struct.pack("IHHII", 16 + len(body), _RTM_DELNEIGH, _REQUEST, 0, 0) + body)


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def _write(path: str, text: str) -> None:
    if _read(path) != text:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # By rename, because an image's resolv.conf is often a link to nowhere.
        with open(f"{path}.zeish", "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
        os.replace(f"{path}.zeish", path)


def trust(certificate: str) -> None:
    """For programs that read no variable, such as wget."""
    for path in _IMAGE_BUNDLES:
        if (text := _read(path)) and certificate not in text:
            _write(path, f"{text}\n{certificate}")


def configure(files: dict[str, str], authorities: str, mirrors: dict[str, str]) -> None:
    """`mirrors` maps an apt source that needs a login to the local address at which the host adds it."""
    for path, text in files.items():
        _write(path, text)
    _write(_BUNDLE, "\n".join([*map(_read, _IMAGE_BUNDLES), authorities]))
    before: dict[str, Any] = {}
    with contextlib.suppress(ValueError):
        before = json.loads(_read(_RECORD))
    for path in ("/etc/apt/sources.list", *glob.glob("/etc/apt/sources.list.d/*")):
        text = _read(path)
        for old, new in (*((local, remote) for remote, local in before.items()), *mirrors.items()):
            text = new.join(re.split(re.escape(old) + r"(?=/?(?:\s|$))", text))
        _write(path, text)
    _write(_RECORD, json.dumps(mirrors))
