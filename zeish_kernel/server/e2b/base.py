"""What E2B's routes share: a body that is read as it comes, the two tokens, and E2B's shape of an error."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from http import HTTPStatus
from typing import Any, TypeVar

from tornado.httputil import HTTPServerRequest
from tornado.iostream import StreamClosedError
from tornado.web import stream_request_body

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import (
    AuthenticationException,
    FileNotFoundException,
    InvalidArgumentException,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    translated,
)
from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import ZeishError
from zeish_kernel.sandboxes.templates import defaults
from zeish_kernel.sdk.handle import Handle
from zeish_kernel.server.api import ANY_SIZE, Inflow, NoSuchMethod
from zeish_kernel.server.base import Handler
from zeish_kernel.server.bodies import TooLarge, short
from zeish_kernel.server.limits import MAX_JSON

T = TypeVar("T")
DAEMON_PORT, INTERPRETER_PORT = 49983, 49999
ACCESS, TRAFFIC = "X-Access-Token", "E2B-Traffic-Access-Token"
"""The headers of a sandbox's two tokens."""
GONE = (SandboxNotFoundException, SandboxNotRunningException)
HOST_NAME = re.compile(r"([0-9]{1,5})-([0-9a-f]{20})\.")
_STALL_SECONDS = 300
_USER = "user"


def addressee(request: HTTPServerRequest) -> tuple[str, int]:
    """The sandbox and the port that a request names: by its host name, or else by its headers."""
    if named := HOST_NAME.match(request.host_name):
        return named[2], int(named[1])
    port = request.headers.get("E2b-Sandbox-Port", "")
    sandbox_id = request.headers.get("E2b-Sandbox-Id", "")[:200]
    return sandbox_id, int(port) if re.fullmatch(r"[0-9]{1,5}", port) else DAEMON_PORT


def unsupported(option: str, cure: str = "leave it out") -> SandboxException:
    return InvalidArgumentException(f"This server can't honour E2B's `{option[:80]}`", cure)


@stream_request_body
class Route(Handler):
    """`answer` starts with the request's head, and is cancelled if the client goes."""

    methods: tuple[str, ...] = ()
    """Empty for any."""
    _work: asyncio.Task[Exception | None] | None = None

    def authenticate(self) -> object:
        """As `admit_by` wants it."""
        raise NotImplementedError

    async def answer(self) -> None:
        raise NotImplementedError

    def prepare(self) -> None:
        self.connection.set_max_body_size(ANY_SIZE)
        self.inflow, self._admitted, self._received = Inflow(), False, 0
        self._work = self.service.sockets.spawn(self._outcome())
        self._work.add_done_callback(self.inflow.discard)

    async def _outcome(self) -> Exception | None:
        """A failure waits for the end of the request's body."""
        try:
            await self._run()
        except Exception as error:
            return error
        return None

    async def _run(self) -> None:
        self.admit_by(self.authenticate)
        self._admitted = True
        if self.methods and self.request.method not in self.methods:
            self.set_header("Allow", ", ".join(self.methods))
            raise NoSuchMethod(f"This path takes {', '.join(self.methods)}", "use one of those")
        await self.answer()

    async def data_received(self, chunk: bytes) -> None:
        """After a refusal the rest is read and dropped, so that the client hears why. A stranger's only so far."""
        self._received += len(chunk)
        await self._pass_on(chunk)
        if not self._admitted and self._received > MAX_JSON:
            self.connection.close()

    async def _pass_on(self, chunk: bytes) -> None:
        """While this waits for a guest that doesn't read, nobody would notice that the client has gone."""
        try:
            async with asyncio.timeout(patience(_STALL_SECONDS)):
                await self.inflow.put(chunk)
        except TimeoutError:
            assert self._work
            self._work.cancel()
            self.connection.close()

    async def _serve(self, **placed: str) -> None:
        assert self._work
        await self._pass_on(b"")
        await asyncio.wait([self._work])
        if self._finished:  # as after the switch to a WebSocket
            return
        if self._work.cancelled():
            self.connection.close()
        elif isinstance(error := self._work.result(), ZeishError):
            self.fail(translated(error))
        elif error and not isinstance(error, StreamClosedError):
            raise error

    get = head = post = put = patch = delete = options = _serve

    def on_connection_close(self) -> None:
        super().on_connection_close()
        if self._work:
            self._work.cancel()

    def fail(self, error: SandboxException) -> None:
        """An answer that has begun must not look whole."""
        if self._headers_written:
            self.connection.close()
        else:
            self.clear_header("Content-Length")
            self.refuse(error)

    def message_of(self, error: SandboxException) -> str:
        return short(str(error))

    def error_json(self, error: SandboxException) -> bytes:
        return json.dumps({"code": self.status_of(error), "message": self.message_of(error)}).encode()

    def write_error(self, status_code: int, **details: Any) -> None:
        self.finish({"code": status_code, "message": HTTPStatus(status_code).phrase})

    async def whole_body(self) -> bytes:
        body = bytearray()
        async for chunk in self.inflow.chunks():
            body += chunk
            if len(body) > MAX_JSON:
                raise TooLarge
            self.hold(len(body))
        return bytes(body)

    def reply(self, value: object, status: int = 200) -> None:
        self.set_status(status)
        if status != 204:
            self.gather(json.dumps(value).encode())

    @contextlib.contextmanager
    def every(self, seconds: float, piece: Callable[[], bytes]) -> Iterator[None]:
        """Send something now and then, since clients and proxies end an answer that is silent for long."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def send() -> None:
            nonlocal timer
            timer = loop.call_later(seconds, send)
            self.write(piece())
            self.flush().add_done_callback(lambda sent: sent.cancelled() or sent.exception())

        timer = loop.call_later(seconds, send)
        try:
            yield
        finally:
            timer.cancel()


class SandboxRoute(Route):
    """A request to one sandbox, which E2B would serve inside it."""

    tokens: tuple[str, ...] = (ACCESS,)
    """The headers of the tokens that open it."""
    sandbox_id = ""
    _template = defaults.Defaults()

    def authenticate(self) -> object:
        self.sandbox_id = addressee(self.request)[0]
        headers = self.request.headers
        if not self.sandbox_id:
            raise AuthenticationException(
                "The request names no sandbox", "send E2b-Sandbox-Id, or use the sandbox's host name"
            )
        if not any(self.is_opened_by(headers.get(name, ""), name, self.sandbox_id) for name in self.tokens):
            raise AuthenticationException(
                "The token is missing, or is not this sandbox's", f"send its {self.tokens[0]} header"
            )
        self.ids = (self.sandbox_id,)
        return self.sandbox_id

    def status_of(self, error: SandboxException) -> int:
        return 502 if isinstance(error, GONE) else error.status_code

    def message_of(self, error: SandboxException) -> str:
        """E2B's clients tell a sandbox that is gone from a broken network by these words."""
        return "The sandbox was not found running. " * isinstance(error, GONE) + super().message_of(error)

    def make(self, kind: type[ops.OnSandbox[T]], **arguments: Any) -> ops.OnSandbox[T]:
        return Handle(self.host, self.sandbox_id).make(kind, **arguments)

    async def call(self, kind: type[ops.OnSandbox[T]], **arguments: Any) -> T:
        return await self.host.call(self.make(kind, **arguments))

    def stream(
        self, kind: type[ops.OnSandbox[T]], **arguments: Any
    ) -> contextlib.aclosing[AsyncGenerator[T]]:
        return contextlib.aclosing(self.host.stream(self.make(kind, **arguments)))

    async def require_running(self) -> None:
        await self.host.wake_if_due(self.sandbox_id)
        _ = self.host.box(self.sandbox_id).live

    async def user(self, named: str | None) -> str | None:
        """E2B's programs expect `user`. An image that has no such account runs them as its own user."""
        await self.require_running()
        self._template = await defaults.of(self.host.box(self.sandbox_id).machine)
        if named or self._template.has_user or not self._knows_homes:
            return named or None
        machine, known = self.host.box(self.sandbox_id).machine, self.service.default_users
        if machine not in known:
            try:
                await self.call(ops.GetFile, path="~", user=_USER)
                known[machine] = _USER
            except (InvalidArgumentException, FileNotFoundException):
                known[machine] = None
        return known[machine]

    @property
    def _knows_homes(self) -> bool:
        return self.host.box(self.sandbox_id).machine.sandboxd.knows_homes

    def from_home(self, path: object, user: str | None) -> object:
        """In E2B a relative path starts at the user's home. That of the default user is where cells start."""
        if path is None:
            path = "."
        if (
            isinstance(path, str)
            and user not in (None, _USER)
            and self._knows_homes
            and not self._template.has_workdir
            and not path.startswith(("/", "~"))
        ):
            return f"~/{path}"
        return path


class Health(SandboxRoute):
    label, methods, tokens = "E2BHealth", ("GET",), (ACCESS, TRAFFIC)
    is_audited = False

    async def answer(self) -> None:
        await self.require_running()
        self.set_status(204)
