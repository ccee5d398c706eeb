"""The server's routes, and its life from the first socket to the last machine."""

from __future__ import annotations

import asyncio
import gc
import os
import re
import signal
import socket
import ssl
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from tornado.httpserver import HTTPServer
from tornado.web import Application, HTTPError

from zeish_kernel.api import frames
from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import AuthenticationException, SandboxException
from zeish_kernel.api.records import SandboxState
from zeish_kernel.base import heap
from zeish_kernel.base.sizes import private_memory
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.sdk import sockets
from zeish_kernel.server import openapi, page
from zeish_kernel.server.api import Api, Duplex, Kind
from zeish_kernel.server.base import Handler, Service, conclude
from zeish_kernel.server.connections import Use
from zeish_kernel.server.e2b import routes as e2b
from zeish_kernel.server.guard import NO_KEY, OWN_KEY
from zeish_kernel.server.kernels import Channels
from zeish_kernel.server.keys import DEFAULT_TENANT

ROOT = "/api/v1"
_DRAIN_SECONDS = 10
_GROWTH = 32 << 20
_THREADS = 256
"""They start as they are needed. With few, one sandbox's long work would hold up the others' short."""


class Fixed(Handler):
    def initialize(self, content: dict[str, Any]) -> None:
        self._content = content

    def get(self) -> None:
        self.write(self._content)


class Metrics(Handler):
    """They are the whole server's, so only the default tenant gets them."""

    is_audited = False

    async def get(self) -> None:
        try:
            self.admit()
            if self.host.tenant != DEFAULT_TENANT:
                raise AuthenticationException("The metrics are the operator's", "see /api/v1/usage")
        except SandboxException as error:
            return self.refuse(error)
        states: Counter[SandboxState] = Counter()
        for host in self.service.tenants.active():
            paused = await asyncio.to_thread(host.paused.all)
            states.update(
                [SandboxState.PAUSED] * len(paused) + [box.info.state for box in host.boxes.values()]
            )
        for state in SandboxState:
            self.service.sandboxes.labels(state).set(states[state])
        self.set_header("Content-Type", CONTENT_TYPE_LATEST)
        self.write(generate_latest(self.service.registry))


class Missing(Handler):
    def prepare(self) -> None:
        raise HTTPError(404)


def application(service: Service) -> Application:
    routes: dict[str, dict[str, Kind]] = {}
    for kind in ops.ALL:
        routes.setdefault(kind.route, {})[kind.method] = kind
    rules: list[Any] = [
        *e2b.rules(),
        (f"{ROOT}/health", Fixed, {"content": {"status": "ok"}}),
        (rf"{ROOT}/openapi\.json", Fixed, {"content": openapi.document(service.limits)}),
        ("/metrics", Metrics),
        *page.rules(),
        (ROOT + frames.ROUTE, Channels),
    ]
    for route, kinds in routes.items():
        handler = Duplex if any(kind.shape == "duplex" for kind in kinds.values()) else Api
        rules.append((ROOT + re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", route), handler, {"kinds": kinds}))
    return Application(
        rules,
        service=service,
        default_handler_class=Missing,
        log_function=conclude,
        websocket_max_message_size=sockets.MAX_MESSAGE,
        websocket_ping_interval=120,
    )


async def _follow_keys(service: Service) -> None:
    """Cut the requests that a withdrawn key has open."""

    def is_withdrawn(use: Use) -> bool:
        return use.key_id not in (OWN_KEY, NO_KEY) and use.key_id not in keys

    while True:
        keys = service.tenants.roster.keys
        service.connections.sweep(is_withdrawn)
        await asyncio.sleep(1)


async def _return_memory() -> None:
    """A request that is cut short leaves its answer in a cycle, and large texts set off no collection."""
    least = private_memory(os.getpid())
    while True:
        await asyncio.sleep(1)
        if (now := private_memory(os.getpid())) > least + _GROWTH:
            heap.trim()
            least = private_memory(os.getpid())
        least = min(least, now)


async def serve(service: Service, listeners: list[socket.socket], tls: ssl.SSLContext | None) -> None:
    """Until SIGINT or SIGTERM, which pause or end every running sandbox."""
    stop, loop, tasks = asyncio.Event(), asyncio.get_running_loop(), Tasks()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    server = HTTPServer(application(service), max_body_size=1 << 20, idle_connection_timeout=120)
    for listener in listeners:
        tasks.spawn(service.connections.accept(listener, server, tls))
    tasks.spawn(_follow_keys(service))
    tasks.spawn(_return_memory())
    service.tenants.start()
    gc.freeze()  # or each collection that a large answer sets off would walk all the modules too
    try:
        await stop.wait()
    finally:
        for host in service.tenants.active():
            host.is_out_of_reach = True
        await tasks.cancel()
        for listener in listeners:
            listener.close()
        await service.connections.drain(_DRAIN_SECONDS)
        for host in service.tenants.active():
            host.stopping = True  # what its kernels save now is never refused
        await service.sockets.cancel()
        await server.close_all_connections()
        await service.tenants.close()
