"""The handlers that turn a request into one of the SDK's operations, and its answer into a response."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Coroutine, Iterable
from itertools import chain
from typing import Any, get_origin

from pydantic import ValidationError
from tornado.iostream import StreamClosedError
from tornado.web import stream_request_body
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import InvalidArgumentException, SandboxException
from zeish_kernel.server.base import Handler
from zeish_kernel.server.bodies import TooLarge, as_object, error_parts, parts
from zeish_kernel.server.limits import MAX_JSON

Kind = type[ops.Operation[Any]]
ANY_SIZE = 1 << 50
_PIECE, _MOST_PARTS = 1 << 18, 500
"""How much of an answer is written in one turn."""
_IDS = ("sandbox_id", "snapshot_id", "volume_id")


class NoSuchMethod(SandboxException):
    code, status_code = "method_not_allowed", 405


def media_type(kind: Kind) -> str:
    if kind.shape != "stream":
        return "application/json"
    if kind.answer is bytes:
        return "image/png" if kind is ops.Screenshot else "application/octet-stream"
    return "application/x-ndjson"


def _parse(kind: Kind, handler: Handler, body: bytes) -> ops.Operation[Any]:
    placed: dict[str, Any] = dict(handler.path_kwargs)
    try:
        if kind.method != "POST":
            query: dict[str, Any] = {}
            for name, raw in handler.request.query_arguments.items():
                field, values = kind.model_fields.get(name), [value.decode() for value in raw]
                several = len(values) > 1 or (field and get_origin(field.annotation) is list)
                query[name] = values if several else values[0]
            return kind.model_validate({**query, **placed})
        arguments = as_object(body)
        placed |= {name: int(placed[name]) for name in placed if kind.model_fields[name].annotation is int}
        return kind.model_validate_json(json.dumps({**arguments, **placed}), strict=True)
    except ValidationError as error:
        raise ops.refusal(error) from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentException(
            f"The request can't be read ({error})", "send UTF-8 and JSON"
        ) from None


class Inflow:
    """Bytes on their way from a client to an operation. The client waits for the operation."""

    def __init__(self) -> None:
        self._chunks: asyncio.Queue[bytes] = asyncio.Queue(4)
        self._wanted = True

    async def put(self, chunk: bytes) -> None:
        """An empty chunk is the end."""
        if self._wanted:
            await self._chunks.put(chunk)

    async def chunks(self) -> AsyncIterator[bytes]:
        while chunk := await self._chunks.get():
            yield chunk

    def discard(self, *_: object) -> None:
        self._wanted = False
        while not self._chunks.empty():
            self._chunks.get_nowait()


@stream_request_body
class Api(Handler):
    SUPPORTED_METHODS = (*Handler.SUPPORTED_METHODS, "TRACE", "QUERY")

    def initialize(self, kinds: dict[str, Kind]) -> None:
        self._kinds = kinds
        self._body, self._received = bytearray(), 0
        self._refusal: SandboxException | None = None
        self._inflow: Inflow | None = None
        self._work: asyncio.Task[None] | None = None
        self._streaming = False
        self._unread = contextlib.ExitStack()

    def prepare(self) -> None:
        headers = self.request.headers
        declared = headers.get("Content-Length", "0")
        large = not declared.isdecimal() or len(declared) > 15 or int(declared) > MAX_JSON
        self.connection.set_max_body_size(ANY_SIZE)
        try:
            if not (kind := self._kinds.get(self.request.method or "")):
                self.set_header("Allow", ", ".join(self._kinds))
                raise NoSuchMethod(f"This path takes {', '.join(self._kinds)}", "use one of those")
            self._kind, self.label = kind, kind.__name__
            self.admit(self.path_kwargs["sandbox_id"] if kind.needs == "token" else None)
            if kind.shape == "upload":
                operation, self._inflow = _parse(kind, self, b""), Inflow()
                operation.feed(self._inflow.chunks())
                self._work = asyncio.create_task(self._answer(operation))
                self._work.add_done_callback(self._inflow.discard)
            elif large:
                raise TooLarge
        except SandboxException as error:
            self._refusal = error
            if large:  # a small body is read to its end, so that the client hears why
                self._hang_up(error)

    def _hang_up(self, error: SandboxException) -> None:
        self.set_header("Connection", "close")
        self.refuse(error)

    async def data_received(self, chunk: bytes) -> None:
        if self._inflow:
            await self._inflow.put(chunk)
        elif not self._finished:
            self._received += len(chunk)
            if self._received > MAX_JSON:
                self._hang_up(self._refusal or TooLarge())
            elif not self._refusal:
                try:
                    self.hold(self._received)
                    self._body += chunk
                except SandboxException as error:
                    self._refusal = error

    async def _serve(self, **placed: str) -> None:
        if self._finished:
            return
        try:
            if self._refusal:
                raise self._refusal
            if self._inflow:
                await self._inflow.put(b"")
            self._work = self._work or asyncio.create_task(
                self._answer(_parse(self._kind, self, bytes(self._body)))
            )
            await asyncio.wait([self._work])
            if not self._work.cancelled():
                self._work.result()
        except StreamClosedError:
            pass
        except SandboxException as error:
            if self._streaming and self._kind.answer is bytes:
                return self.connection.close()  # bytes have no room for an error, and must not look whole
            if not self._streaming:
                self.begin_refusal(error)
            with contextlib.suppress(StreamClosedError):
                await self._send(error_parts(error.code, error))
        finally:
            self._unread.close()

    async def _send(self, parts: Iterable[bytes], *, gathers: bool = False) -> None:
        """Others get their turn between any two pieces. Unless it `gathers` them, each waits for the client."""
        piece = bytearray()
        for count, part in enumerate(parts, 1):
            piece += part
            if len(piece) >= _PIECE or not count % _MOST_PARTS:
                if gathers:
                    self.gather(bytes(piece))
                else:
                    self.write(bytes(piece))
                    await self.flush()
                piece.clear()
                await asyncio.sleep(0)
        self.write(bytes(piece))

    get = head = post = put = patch = delete = options = trace = query = _serve

    @property
    def is_audited(self) -> bool:
        """Looking at a tenant's lists and figures leaves no line, since dashboards do it all day."""
        kind = self._kinds.get(self.request.method or "")
        return super().is_audited and not (
            kind and (kind.method, kind.needs, self.get_status()) == ("GET", "key", 200)
        )

    def on_connection_close(self) -> None:
        super().on_connection_close()
        if self._work:
            self._work.cancel()
            self._work.add_done_callback(
                lambda work: work.cancelled() or work.exception()
            )  # nobody is left to hear

    async def _answer(self, operation: ops.Operation[Any]) -> None:
        self.set_header("Content-Type", media_type(type(operation)))
        if operation.shape != "upload":  # whose request may never reach `_serve`
            self._unread.enter_context(self.host.unread.holding(operation))
        if operation.shape != "stream":
            key = self.request.headers.get("Idempotency-Key")
            if key and takes_idempotency_key(type(operation)):
                answer = await self.replays.once(key, repr(operation), lambda: self._call(operation))
            else:
                answer = await self._call(operation)
            made = answer if isinstance(answer, list) else [answer]
            self.ids = tuple(getattr(one, name) for one in made[:100] for name in _IDS if hasattr(one, name))
            return await self._send(parts(answer, operation.answer), gathers=operation.method == "GET")
        async with contextlib.aclosing(self.host.stream(operation)) as items:
            async for item in items:
                self._streaming = True
                await self._send([item] if isinstance(item, bytes) else chain(parts(item), [b"\n"]))
                await self.flush()

    async def _call(self, operation: ops.Operation[Any]) -> Any:
        if isinstance(operation, ops.IssueToken):
            await self.host.wake_if_due(operation.sandbox_id)
            _ = self.host.box(operation.sandbox_id).live
            assert self.client
            return self.service.credentials.issue(self.client, operation.sandbox_id)
        return await self.host.call(operation)


def takes_idempotency_key(kind: Kind) -> bool:
    """A token would be stale when it was replayed, and a map's results are too large to keep."""
    return (
        kind.needs == "key"
        and kind.method not in ("GET", "PUT")
        and kind not in (ops.IssueToken, ops.MapCode)
    )


class Socket(Handler, WebSocketHandler):
    """A WebSocket whose work starts when it opens, and is cancelled when it closes."""

    _work: asyncio.Task[None] | None = None

    def begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.set_nodelay(True)
        self._work = self.service.sockets.spawn(work)
        self._work.add_done_callback(lambda _: self.close())
        return self._work

    def on_close(self) -> None:
        if self._work:
            self._work.cancel()


class Duplex(Socket):
    max_message_size = MAX_JSON

    def initialize(self, kinds: dict[str, Kind]) -> None:
        self._kind = kinds["GET"]
        self._inflow = Inflow()
        self.label = self._kind.__name__

    def prepare(self) -> None:
        try:
            self.admit(self.path_kwargs["sandbox_id"])
            self._operation = _parse(self._kind, self, b"")
            if self.request.headers.get("Upgrade", "").lower() != "websocket":
                raise InvalidArgumentException("This path is a WebSocket's", "ask for the upgrade")
        except SandboxException as error:
            self.refuse(error)

    def open(self, *args: str, **placed: str) -> None:
        self._operation.feed(self._inflow.chunks())
        self.begin(self._carry()).add_done_callback(self._inflow.discard)

    async def _carry(self) -> None:
        with contextlib.suppress(SandboxException, WebSocketClosedError):  # the close is the answer
            async with contextlib.aclosing(self.host.stream(self._operation)) as chunks:
                async for chunk in chunks:
                    await self.write_message(chunk, binary=True)

    async def on_message(self, message: str | bytes) -> None:
        await self._inflow.put(message.encode() if isinstance(message, str) else message)
