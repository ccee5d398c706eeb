"""What every handler shares: the server's state, admission, and the one shape of an error."""

from __future__ import annotations

import json
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from tornado.http1connection import HTTP1Connection
from tornado.web import RequestHandler

from zeish_kernel.api import versions
from zeish_kernel.api.exceptions import AuthenticationException, SandboxException, TimeoutException
from zeish_kernel.api.operations import adapter
from zeish_kernel.api.records import SandboxState, TimedOutCell
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.base.version import VERSION
from zeish_kernel.machine.machine import Machine
from zeish_kernel.server.guard import Credentials, RateLimit, Replays
from zeish_kernel.server.policy import Limits, ServerHost
from zeish_kernel.server.remote_kernel import RemoteKernel


class Service:
    def __init__(self, host: ServerHost, limits: Limits, key: str) -> None:
        self.host = host
        self.limits = limits
        self.credentials = Credentials(key, limits.token_seconds, host.realm)
        self.rate = RateLimit(limits.requests_per_second)
        self.replays = Replays()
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
        Gauge("zeish_machines", "Machines in use", registry=registry).set_function(lambda: host.machines)
        Gauge("zeish_capacity", "Machines allowed", registry=registry).set(limits.machines)
        sandboxes = Gauge("zeish_sandboxes", "Sandboxes", ["state"], registry=registry)
        for state in SandboxState:
            sandboxes.labels(state).set_function(lambda state=state: self._count(state))  # type: ignore[misc]

    def _count(self, state: SandboxState) -> int:
        held = (box.info for box in self.host.boxes.values())
        return sum(
            info.state == state for info in (*held, *(paused.info for paused in self.host.paused.all()))
        )


def error_body(code: str, error: SandboxException) -> bytes:
    problem: dict[str, Any] = {"code": code, "message": str(error), "cause": error.cause, "cure": error.cure}
    if isinstance(error, TimeoutException) and error.execution:
        cell = TimedOutCell(error.execution, error.started)
        problem["cell"] = adapter(TimedOutCell).dump_python(cell, mode="json")
    return json.dumps({"error": problem}).encode() + b"\n"


class Handler(RequestHandler):
    label = "other"
    """What the metrics call this request."""
    assumed_version: str | None = VERSION
    """Of a client that gives none. A plain HTTP caller needs none."""

    @property
    def service(self) -> Service:
        service: Service = self.settings["service"]
        return service

    @property
    def host(self) -> ServerHost:
        """That of the tenant whose key or token the request has."""
        return self.service.host

    def lasting(self, purpose: str, subject: str) -> str:
        """A token for one purpose and one sandbox, volume or build. It lasts as long as the request's key."""
        return self.service.credentials.lasting(purpose, subject)

    def is_opened_by(self, token: str, purpose: str, subject: str) -> bool:
        """If `lasting` gave that token, the request is its tenant's from now on."""
        return self.service.credentials.is_lasting(purpose, subject, token)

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

    def compute_etag(self) -> None:
        return None

    def admit(self, sandbox_id: str | None = None) -> None:
        def authenticate() -> str | None:
            self.service.credentials.check(self.request.headers.get("Authorization", ""), sandbox_id)
            return sandbox_id

        self.admit_by(authenticate)
        versions.check(client=self.request.headers.get(versions.HEADER, self.assumed_version), server=VERSION)

    def admit_by(self, authenticate: Callable[[], object]) -> None:
        """Strangers and each sandbox's token have buckets of their own, so neither can use up the key's."""
        service, address = self.service, self.request.remote_ip
        try:
            client = authenticate()
        except AuthenticationException:
            service.rate.spend(address)
            raise
        service.rate.spend((address, client))

    def status_of(self, error: SandboxException) -> int:
        return error.status_code

    def reason_of(self, error: SandboxException) -> str | None:
        """The words of the status line, if they aren't the usual ones."""
        return None

    def error_json(self, error: SandboxException) -> bytes:
        return error_body(error.code, error)

    def refuse(self, error: SandboxException) -> None:
        self.set_status(status := self.status_of(error), self.reason_of(error))
        self.set_header("Content-Type", "application/json")
        if status == 401:
            self.set_header("WWW-Authenticate", "Bearer")
        elif status == 429:
            self.set_header("Retry-After", "1")
        self.finish(self.error_json(error))

    def write_error(self, status_code: int, **details: Any) -> None:
        phrase = HTTPStatus(status_code).phrase
        cure = "see the server's log" if status_code >= 500 else "/api/v1/openapi.json describes the API"
        self.finish(error_body(phrase.lower().replace(" ", "_"), SandboxException(phrase, cure)))


def count_request(handler: RequestHandler) -> None:
    if isinstance(handler, Handler):
        handler.service.requests.labels(handler.label, handler.get_status()).inc()
        handler.service.seconds.labels(handler.label).observe(handler.request.request_time())
