"""The Connect protocol over HTTP/1.1, with the JSON messages that E2B's clients use."""

from __future__ import annotations

import base64
import binascii
import contextlib
import inspect
import json
import struct
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from zeish_kernel.api.exceptions import InvalidArgumentException, SandboxException
from zeish_kernel.kernel.message import Json
from zeish_kernel.server.bodies import TooLarge, as_object
from zeish_kernel.server.e2b.base import GONE, SandboxRoute, unsupported
from zeish_kernel.server.limits import MAX_JSON

Method = TypeVar("Method", bound=Callable[..., Any])
METHODS: dict[str, tuple[Callable[..., Any], Json | None]] = {}
_FRAME = struct.Struct(">BI")
_LAST = 2
_STREAMED = "application/connect+json"
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    404: "not_found",
    408: "deadline_exceeded",
    413: "invalid_argument",
    429: "resource_exhausted",
    502: "unavailable",
}
_PING_SECONDS = 30


class AlreadyExists(SandboxException):
    code = "already_exists"


def method(name: str, ping: Json | None = None) -> Callable[[Method], Method]:
    """Serve a coroutine, or a generator whose silences are filled with `ping`. Each gets the first message."""

    def register(function: Method) -> Method:
        METHODS[name] = function, ping
        return function

    return register


def decoded(text: object) -> bytes:
    try:
        return base64.urlsafe_b64decode(f"{text or ''}==")  # this takes both alphabets
    except (binascii.Error, ValueError):
        raise InvalidArgumentException("A field of bytes isn't base64", "encode it") from None


def _frame(message: Json, flags: int = 0) -> bytes:
    text = json.dumps(message).encode()
    return _FRAME.pack(flags, len(text)) + text


class Rpc(SandboxRoute):
    methods = ("POST",)
    _framed = False

    async def answer(self) -> None:
        name, media = self.path_kwargs["name"], self.request.headers.get("Content-Type", "").partition(";")[0]
        if name not in METHODS:
            raise unsupported(name)
        if media not in ("application/json", _STREAMED):
            raise InvalidArgumentException(f"Messages in {media[:80]!r} aren't served", "send JSON")
        (function, ping), self.label, self._framed = METHODS[name], f"E2B{name}", media == _STREAMED
        self.set_header("Content-Type", media)
        if not self._framed:
            if ping:
                raise InvalidArgumentException(f"`{name}` answers with a stream", f"send {_STREAMED}")
            return self.reply(await function(self, as_object(await self.whole_body())))
        self.messages = self._messages()
        result = function(self, await anext(self.messages, {}))
        if inspect.isawaitable(result):
            self.write(_frame(await result))
        else:
            await self._send_all(result, ping or {})
        self.write(_frame({}, _LAST))

    async def _send_all(self, messages: Any, ping: Json) -> None:
        async with contextlib.aclosing(messages):
            self.write(_frame(await anext(messages)))
            await self.flush()
            with self.every(_PING_SECONDS, lambda: _frame(ping)):
                async for message in messages:
                    self.write(_frame(message))
                    await self.flush()

    async def _messages(self) -> AsyncIterator[Json]:
        buffer = bytearray()
        async for chunk in self.inflow.chunks():
            buffer += chunk
            self.hold(len(buffer))
            while len(buffer) >= _FRAME.size:
                flags, size = _FRAME.unpack_from(buffer)
                if size > MAX_JSON:
                    raise TooLarge
                if flags:
                    raise InvalidArgumentException("Compressed messages aren't served", "send them plain")
                if len(buffer) < (end := _FRAME.size + size):
                    break
                message, buffer = as_object(bytes(buffer[_FRAME.size : end])), buffer[end:]
                yield message
        if buffer:
            raise InvalidArgumentException("The request ends inside a message", "send it again")

    async def caller(self) -> str | None:
        """The user, whom a client names as in a login with no password."""
        scheme, _, login = self.request.headers.get("Authorization", "").partition(" ")
        named = decoded(login).decode(errors="replace").partition(":")[0] if scheme == "Basic" else None
        return await self.user(named)

    def _problem(self, error: SandboxException) -> Json:
        code = (
            error.code if isinstance(error, AlreadyExists) else _CODES.get(self.status_of(error), "internal")
        )
        return {"code": code, "message": self.message_of(error)}

    def error_json(self, error: SandboxException) -> bytes:
        return json.dumps(self._problem(error)).encode()

    def fail(self, error: SandboxException) -> None:
        """If the sandbox ends under a stream, the connection is cut. A client then asks how it is, and says so."""
        if self._framed and not (self._headers_written and isinstance(error, GONE)):
            self.write(_frame({"error": self._problem(error)}, _LAST))
        else:
            super().fail(error)
