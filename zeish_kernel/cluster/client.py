"""Reaches the gateway, which starts at its first use and ends with this process.

Ray's driver is a process of its own because Ray ends a driver that loses its cluster, takes over its
signals, and puts its working folder on every worker's import path. A kernel can afford none of those.
"""

from __future__ import annotations

import importlib.util
import os
import socket
import subprocess
import sys
import threading

from zeish_kernel.cluster.pipe import Pipe
from zeish_kernel.errors import HostError, SettingsError
from zeish_kernel.runtime import Runtime

_gateways: dict[tuple[str, str], tuple[subprocess.Popen[bytes], socket.socket]] = {}
_lock = threading.Lock()


def lost(runtime: Runtime) -> HostError:
    return HostError(
        f"The Ray cluster at {runtime.settings.ray_address} was lost",
        "check it with `ray status`, and try again",
    )


async def connect(runtime: Runtime) -> Pipe:
    """A pipe for one request."""
    address = runtime.settings.ray_address
    if not address:
        raise SettingsError(
            "No Ray cluster is set", "set `ray_address` to its head's HOST:PORT, or to `auto` for this host's"
        )
    if "://" in address:
        raise SettingsError(
            f"`ray_address` can't be {address!r}, as Ray Client can't stream",
            "join this host to the cluster with `ray start --address HOST:PORT --num-cpus 0`, and give "
            "that HOST:PORT",
        )
    if not importlib.util.find_spec("ray"):
        raise HostError("Ray is not installed here", "run `pip install 'zeish-kernel[ray]'`")
    key = str(runtime.home.path), address
    ours, theirs = socket.socketpair()
    with theirs, _lock:
        if key in _gateways and not _hand_over(_gateways[key][1], theirs):
            process, control = _gateways.pop(key)
            control.close()
            process.kill()
            process.wait()
        if key not in _gateways:
            _gateways[key] = _start(*key)
            _hand_over(_gateways[key][1], theirs)
    return await Pipe.on(ours)


def _hand_over(control: socket.socket, end: socket.socket) -> bool:
    try:
        socket.send_fds(control, [b"+"], [end.fileno()])
    except OSError:
        return False
    return True


def _start(home: str, address: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    control, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "zeish_kernel.cluster.gateway", home, address],
            cwd="/",
            env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0"},
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    return process, control
