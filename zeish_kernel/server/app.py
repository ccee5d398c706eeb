"""The server's routes, and its life from the first socket to the last machine."""

from __future__ import annotations

import asyncio
import re
import signal
import socket
import ssl
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from tornado.httpserver import HTTPServer
from tornado.web import Application, HTTPError

from zeish_kernel.api import frames
from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import SandboxException
from zeish_kernel.sdk import sockets
from zeish_kernel.server import openapi
from zeish_kernel.server.api import Api, Duplex, Kind
from zeish_kernel.server.base import Handler, Service, count_request
from zeish_kernel.server.e2b import routes as e2b
from zeish_kernel.server.kernels import Channels

ROOT = "/api/v1"


class Fixed(Handler):
    def initialize(self, content: dict[str, Any]) -> None:
        self._content = content

    def get(self) -> None:
        self.write(self._content)


class Metrics(Handler):
    def get(self) -> None:
        try:
            self.admit()
        except SandboxException as error:
            return self.refuse(error)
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
        (ROOT + frames.ROUTE, Channels),
    ]
    for route, kinds in routes.items():
        handler = Duplex if any(kind.shape == "duplex" for kind in kinds.values()) else Api
        rules.append((ROOT + re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", route), handler, {"kinds": kinds}))
    return Application(
        rules,
        service=service,
        default_handler_class=Missing,
        log_function=count_request,
        websocket_max_message_size=sockets.MAX_MESSAGE,
        websocket_ping_interval=120,
    )


async def serve(service: Service, listeners: list[socket.socket], tls: ssl.SSLContext | None) -> None:
    """Until SIGINT or SIGTERM, which end or pause every running sandbox."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    server = HTTPServer(
        application(service), ssl_options=tls, max_body_size=1 << 20, idle_connection_timeout=120
    )
    server.add_sockets(listeners)
    try:
        await stop.wait()
    finally:
        server.stop()
        await service.sockets.cancel()
        await server.close_all_connections()
        await service.host.close()
