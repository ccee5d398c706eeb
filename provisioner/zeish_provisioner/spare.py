"""A relay that is started ahead of its kernel, and waits for `spare_pool.py` to say whose it is."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.kernel.spares import IDLE_SECONDS, Spares
from zeish_kernel.machine import initramfs
from zeish_kernel.store.store import Store
from zeish_provisioner.local import upgraded_since

_MODULES = (
    "zeish_provisioner.choice",
    "zeish_provisioner.relay",
    "zeish_provisioner.sockets",
    "zeish_kernel.workspace.file_sync",
    "tomllib",
)


async def wait(pool: socket.socket, home: Path, template: str) -> Spares | None:
    """Returns its machine once this process has a launch's arguments, variables and folder. With None, it exits."""
    began, spares = time.time(), Spares(Store(Home(home), lazy=True))
    spares.keep(template, int(bool(template)))
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(lambda: [*map(importlib.import_module, _MODULES)])
    await asyncio.to_thread(initramfs.code_digest)
    news = asyncio.Event()
    pool.setblocking(False)
    loop.add_reader(pool, news.set)
    loop.add_signal_handler(signal.SIGTERM, news.set)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(news.wait(), IDLE_SECONDS)
    loop.remove_reader(pool)
    with contextlib.suppress(OSError, ValueError):
        if not upgraded_since(began):
            await _become(pool)
            return spares
    pool.close()
    await spares.close()
    spares.store.close()
    return None


async def _become(pool: socket.socket) -> None:
    """Raises if no whole launch has come."""
    output, errors, provisioner, orders = socket.recv_fds(pool, 1, 4, socket.MSG_CMSG_CLOEXEC)[1]
    text = b""
    while more := await asyncio.get_running_loop().sock_recv(pool, 1 << 16):
        text += more
    launch = json.loads(text)
    os.chdir(launch["cwd"])
    os.environ.clear()
    os.environ.update(launch["env"])
    time.tzset()
    for number, fd in enumerate((output, errors), 1):
        os.dup2(fd, number)
        os.close(fd)
    sys.argv[1:] = [*launch["arguments"], "--provisioner-fd", str(provisioner), "--orders-fd", str(orders)]
