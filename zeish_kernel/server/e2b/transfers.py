"""E2B's `/files`: a file's bytes, in either direction, by the access token or a URL that is signed with it."""

from __future__ import annotations

import base64
import hashlib
import hmac
import re
import time
from collections import deque
from collections.abc import AsyncIterator

from python_multipart import MultipartParser
from python_multipart.exceptions import MultipartParseError
from python_multipart.multipart import parse_options_header

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import AuthenticationException, InvalidArgumentException
from zeish_kernel.kernel.message import Json
from zeish_kernel.sandboxes.files import inflated
from zeish_kernel.server.e2b.base import ACCESS, SandboxRoute, addressee, unsupported
from zeish_kernel.server.guard import Caller

_METADATA = "x-metadata-"
_MAX_HEAD = 1 << 16


class Form:
    """The files of a multipart body, one after another, with no more than a chunk of them in memory."""

    def __init__(self, boundary: bytes, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._head = chunks, bytearray()
        self._parsed: deque[str | bytes | None] = deque()
        """For each part its file's name, its pieces, and None."""
        self._ended = False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_value": lambda data, start, end: self._head.extend(data[start:end]),
                "on_header_end": lambda: self._head.extend(b"\n"),
                "on_headers_finished": self._begin_part,
                "on_part_data": lambda data, start, end: self._parsed.append(bytes(data[start:end])),
                "on_part_end": lambda: self._parsed.append(None),
                "on_end": lambda: setattr(self, "_ended", True),
            },
        )

    def _begin_part(self) -> None:
        values = (parse_options_header(bytes(value))[1] for value in self._head.split(b"\n"))
        options = next((options for options in values if b"name" in options), {})
        self._head.clear()
        is_file = b"filename" in options or options.get(b"name") == b"file"
        self._parsed.append(options.get(b"filename", b"").decode(errors="replace") if is_file else None)

    async def _next(self) -> str | bytes | None:
        """Raises EOFError after the last part."""
        try:
            while not self._parsed:
                if self._ended:
                    raise EOFError
                if not (chunk := await anext(self._chunks, b"")) or len(self._head) > _MAX_HEAD:
                    raise MultipartParseError("it is cut short, or has too long a header")
                self._parser.write(chunk)
        except MultipartParseError as error:
            raise InvalidArgumentException(f"The form can't be read ({error})", "send it again") from None
        return self._parsed.popleft()

    async def next_file(self) -> str | None:
        """Its name, or None at the end. Parts that are no file are passed over."""
        try:
            while not isinstance(name := await self._next(), str):
                pass
        except EOFError:
            return None
        return name

    async def content(self) -> AsyncIterator[bytes]:
        while isinstance(piece := await self._next(), bytes):
            if piece:
                yield piece


class Files(SandboxRoute):
    label, methods = "E2BFiles", ("GET", "POST")

    def _argument(self, name: str) -> str:
        return self.request.query_arguments.get(name, [b""])[0].decode(errors="replace")

    def authenticate(self) -> object:
        """A signed URL may not say whose it is, and is then tried against each sandbox."""
        if ACCESS in self.request.headers or not self._argument("signature"):
            return super().authenticate()
        named, expiry = addressee(self.request)[0], self._argument("signature_expiration")
        candidates = (
            (caller, sandbox_id)
            for host in self.service.tenants.active()
            for caller in self.service.credentials.callers(host.tenant)
            for sandbox_id in ([named] if named else [*host.boxes, *host.paused.ids()])
        )
        self.client, self.sandbox_id = next(
            (one for one in candidates if self._is_signed_by(*one)), (None, "")
        )
        if not self.sandbox_id or not re.fullmatch(r"(-?[0-9]{1,18})?", expiry):
            raise AuthenticationException("The signature is wrong", "make the URL again")
        if expiry and int(expiry) < time.time():
            raise AuthenticationException("signature is already expired")  # E2B's programs compare this
        self.ids = (self.sandbox_id,)
        return self.sandbox_id

    def _is_signed_by(self, caller: Caller, sandbox_id: str) -> bool:
        verb = "read" if self.request.method == "GET" else "write"
        token = self.service.credentials.lasting(caller, ACCESS, sandbox_id)
        parts = [self._argument("path"), verb, self._argument("username"), token]
        signed = ":".join([*parts, *filter(None, [self._argument("signature_expiration")])])
        expected = b"v1_" + base64.b64encode(hashlib.sha256(signed.encode()).digest()).rstrip(b"=")
        return hmac.compare_digest(expected, self._argument("signature").encode())

    async def answer(self) -> None:
        path, user = self._argument("path"), await self.user(self._argument("username"))
        if self.request.method == "POST":
            return self.reply(await self._upload(path, user))
        self.set_header("Content-Type", "application/octet-stream")
        self.set_header("Content-Disposition", "attachment")
        async with self.stream(ops.ReadFile, path=self.from_home(path, user), user=user) as chunks:
            async for chunk in chunks:
                self.write(chunk)
                await self.flush()

    async def _upload(self, path: str, user: str | None) -> list[Json]:
        headers, body = self.request.headers, self.inflow.chunks()
        media, options = parse_options_header(headers.get("Content-Type"))
        if (encoding := headers.get("Content-Encoding", "identity").lower()) not in ("gzip", "identity"):
            raise unsupported(f"Content-Encoding: {encoding}", "use gzip, or none")
        body = inflated(body) if encoding == "gzip" else body
        if media != b"multipart/form-data":
            return [await self._write(path, user, body)]
        if not options.get(b"boundary"):
            raise InvalidArgumentException("The form has no boundary", "state it in Content-Type")
        form, written = Form(options[b"boundary"], body), []
        while (name := await form.next_file()) is not None:
            written.append(await self._write(path or name, user, form.content()))
        if not written:
            raise InvalidArgumentException("The form holds no file", "send it in a field called `file`")
        return written

    async def _write(self, path: str, user: str | None, content: AsyncIterator[bytes]) -> Json:
        headers = ((name.lower(), value) for name, value in self.request.headers.get_all())
        metadata = [
            f"{name[len(_METADATA) :]}={value}" for name, value in headers if name.startswith(_METADATA)
        ]
        operation = self.make(
            ops.WriteFile, path=path and self.from_home(path, user), user=user, metadata=metadata
        )
        operation.feed(content)
        entry = await self.host.call(operation)
        written = {"name": entry.name, "type": "file", "path": entry.path}
        return {**written, "metadata": entry.metadata} if entry.metadata else written
