"""What every handler shares: the server's state, admission, and the one shape of an error."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from tornado.http1connection import HTTP1Connection
from tornado.web import RequestHandler

from zeish_kernel.api import versions
from zeish_kernel.api.exceptions import AuthenticationException, CapacityException, SandboxException
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.base.version import VERSION
from zeish_kernel.machine.machine import Machine
from zeish_kernel.server import audit
from zeish_kernel.server.bodies import error_parts
from zeish_kernel.server.connections import Connections, Use
from zeish_kernel.server.guard import Caller, Credentials, RateLimit, Replays
from zeish_kernel.server.limits import Limits
from zeish_kernel.server.policy import ServerHost
from zeish_kernel.server.remote_kernel import RemoteKernel
from zeish_kernel.server.tenants import Tenants

_MOST_AUDITED_IDS = 100
_SMALL_ANSWER = 1 << 20
_CLIENT_LEFT = 499
"""The status that nginx logs for that."""


class Service:
    def __init__(self, tenants: Tenants, limits: Limits, own_key: str) -> None:
        self.tenants = tenants
        self.limits = limits
        self.credentials = Credentials(tenants, own_key, limits.token_seconds)
        self.connections = Connections(limits.descriptors.clients, lambda: len(tenants.hosts))
        self.rate = RateLimit(limits.requests_per_second)
        self.replays: dict[str, Replays] = defaultdict(Replays)
        """By tenant."""
        self.sockets = Tasks()
        self.kernels: dict[str, RemoteKernel] = {}
        """By the key that its restart will come with."""
        self.default_users: WeakKeyDictionary[Machine, str | None] = WeakKeyDictionary()
        """Whom E2B's routes act as in each machine, unless a request says."""
        registry = self.registry = CollectorRegistry()
        self.requests = Counter(
            "zeish_requests", "Requests answered", ["operation", "status"], registry=registry
        )
        self.seconds = Histogram("zeish_request_seconds", "Time to answer", ["operation"], registry=registry)
        Gauge("zeish_machines", "Machines in use", registry=registry).set_function(
            lambda: sum(host.machines for host in tenants.hosts.values())
        )
        Gauge("zeish_capacity", "Machines allowed", registry=registry).set(limits.machines)
        self.sandboxes = Gauge("zeish_sandboxes", "Sandboxes", ["state"], registry=registry)


class Handler(RequestHandler):
    label = "other"
    """What the metrics and the audit log call this request."""
    assumed_version: str | None = VERSION
    """Of a client that gives none. A plain HTTP caller needs none."""
    client: Caller | None = None
    """Whose key or token it has."""
    ids: tuple[str, ...] = ()
    """Of what it has made or used, beside any in its path."""
    _use: Use | None = None
    _gathered = 0
    _is_concluded = False

    @property
    def service(self) -> Service:
        service: Service = self.settings["service"]
        return service

    @property
    def host(self) -> ServerHost:
        """That of the caller's tenant."""
        assert self.client
        return self.service.tenants.host(self.client.tenant)

    @property
    def replays(self) -> Replays:
        return self.service.replays[self.host.tenant]

    def lasting(self, purpose: str, subject: str) -> str:
        """A token for one purpose and one sandbox, volume or build. It lasts as long as the request's key."""
        assert self.client
        return self.service.credentials.lasting(self.client, purpose, subject)

    def is_opened_by(self, token: str, purpose: str, subject: str) -> bool:
        """If `lasting` gave that token, the request is its tenant's from now on."""
        self.client = self.service.credentials.by_lasting(token, purpose, subject)
        return bool(self.client)

    @property
    def connection(self) -> HTTP1Connection:
        assert isinstance(self.request.connection, HTTP1Connection)
        return self.request.connection

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        self.set_header("Content-Type", "application/json")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cache-Control", "no-store")
        self.set_header(versions.HEADER, VERSION)
        if self.service.connections.is_draining:
            self.set_header("Connection", "close")

    def compute_etag(self) -> None:
        return None

    def admit(self, sandbox_id: str | None = None) -> None:
        def authenticate() -> str | None:
            self.client = self.service.credentials.check(
                self.request.headers.get("Authorization", ""), sandbox_id
            )
            return sandbox_id

        self.admit_by(authenticate)
        versions.check(client=self.request.headers.get(versions.HEADER, self.assumed_version), server=VERSION)

    def admit_by(self, authenticate: Callable[[], object]) -> None:
        """`authenticate` sets `client`, and returns what its token is for, or None for a key.

        Strangers and each sandbox have shares of their own, so neither can use up the key's.
        """
        service, address = self.service, self.request.remote_ip
        try:
            subject = authenticate()
        except AuthenticationException:
            self.client = None
            service.rate.spend(address)
            raise
        assert self.client
        service.rate.spend((address, self.client.tenant, subject))
        use, self._stream = Use(self.client.tenant, self.client.key_id, subject), self.connection.stream
        service.connections.take(self._stream, use)
        self._use = use

    def hold(self, size: int) -> None:
        """Count what the request now has in memory against its tenant."""
        if self._use:
            self.service.connections.hold(self._stream, size)

    def gather(self, piece: bytes) -> None:
        """Add to the answer of a read, which goes out whole. A large one is refused if its tenant holds much."""
        self._gathered += len(piece)
        try:
            if self._gathered > _SMALL_ANSWER:
                self.hold(self._gathered)
        except CapacityException:
            self.clear()
            raise
        self.write(piece)

    def status_of(self, error: SandboxException) -> int:
        return error.status_code

    def reason_of(self, error: SandboxException) -> str | None:
        """The words of the status line, if they aren't the usual ones."""
        return None

    def error_json(self, error: SandboxException) -> bytes:
        return b"".join(error_parts(error.code, error))

    def begin_refusal(self, error: SandboxException) -> None:
        self.set_status(status := self.status_of(error), self.reason_of(error))
        self.set_header("Content-Type", "application/json")
        if status == 401:
            self.set_header("WWW-Authenticate", "Bearer")
        elif status == 429:
            self.set_header("Retry-After", "1")

    def refuse(self, error: SandboxException) -> None:
        self.begin_refusal(error)
        self.finish(self.error_json(error))

    def write_error(self, status_code: int, **details: Any) -> None:
        phrase = HTTPStatus(status_code).phrase
        cure = "see the server's log" if status_code >= 500 else "/api/v1/openapi.json describes the API"
        self.finish(b"".join(error_parts(phrase.lower().replace(" ", "_"), SandboxException(phrase, cure))))

    @property
    def is_audited(self) -> bool:
        """What is refused for its rate would fill the log, and did nothing."""
        return self.get_status() == 401 or bool(self._use)

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self.conclude()  # tornado logs no request whose body never ended, though it may have run a command

    def conclude(self) -> None:
        """It has had its answer, has become a WebSocket, or has lost its client. Only the first call counts."""
        if self._is_concluded:
            return
        service, request, self._is_concluded = self.service, self.request, True
        status = self.get_status() if self._headers_written or self._finished else _CLIENT_LEFT
        service.requests.labels(self.label, status).inc()
        service.seconds.labels(self.label).observe(request.request_time())
        if self._use and status == HTTPStatus.SWITCHING_PROTOCOLS:
            self._use.is_socket = True
        elif self._use:
            service.connections.finish(self._stream)
        if self.is_audited:
            # A stranger's path may hold a key of any form, by mistake.
            path = request.path if self.client else re.sub(r"[^/]{16,}", "[hidden]", request.path)
            audit.record(
                service.tenants.folder,
                self.client.tenant if self.client else audit.STRANGERS,
                key=self.client and self.client.key_id,
                address=request.remote_ip,
                operation=self.label,
                request=service.credentials.hide(f"{request.method} {path}")[:300],
                ids=self.ids[:_MOST_AUDITED_IDS],
                status=status,
            )


def conclude(handler: RequestHandler) -> None:
    if isinstance(handler, Handler):
        handler.conclude()
