"""Carries out the operations on a server, by the route that each one states."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import ValidationError
from tornado.websocket import WebSocketClosedError

from zeish_kernel import settings
from zeish_kernel.api import operations as ops
from zeish_kernel.api import versions
from zeish_kernel.api.exceptions import SandboxException, TimeoutException, translated
from zeish_kernel.api.records import TimedOutCell
from zeish_kernel.api.shared_settings import SDK_DEFAULTS, for_server
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import log
from zeish_kernel.base.version import VERSION
from zeish_kernel.errors import SettingsError
from zeish_kernel.sdk import sockets
from zeish_kernel.settings import secrets

T = TypeVar("T")
_ATTEMPTS = 6


def _with_local_settings(operation: ops.Operation[Any]) -> ops.Operation[Any]:
    """This side's variables and files count as they would for a local sandbox."""

    def load(arguments: Any) -> settings.Settings:
        try:
            return settings.load(Path.cwd(), arguments=arguments, defaults=SDK_DEFAULTS, warn=log.warning)
        except SettingsError as error:
            raise translated(error) from None

    if isinstance(operation, ops.CreateSandbox):
        chosen = for_server(load(operation.settings), SDK_DEFAULTS, operation.settings)
        return operation.model_copy(update={"settings": chosen})
    changes = operation.secrets if isinstance(operation, ops.ResumeSandbox | ops.UpdateSecrets) else {}
    if whole := {name: change for name, change in changes.items() if not isinstance(change, str | None)}:
        found = secrets.table(load({"secrets": whole}).secrets, values=True)
        return operation.model_copy(update={"secrets": changes | found})
    return operation


def _parse(operation: ops.Operation[T], text: bytes) -> T:
    try:
        value: T = ops.adapter(operation.answer).validate_json(text)
    except ValidationError:
        raise SandboxException("The server's answer isn't this API's", "check ZEISH_API_URL") from None
    return value


def _refusal(status: int, body: bytes) -> SandboxException:
    error = sockets.refusal(status, body)
    if isinstance(error, TimeoutException):
        with contextlib.suppress(KeyError, ValidationError):  # it was no cell
            cell = ops.adapter(TimedOutCell).validate_python(json.loads(body)["error"]["cell"])
            error.of_cell(cell.execution, cell.started)
    return error


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own also breaks at characters that JSON leaves in its strings."""
    start: list[bytes] = []
    async for chunk in response.aiter_bytes():
        *ended, rest = chunk.split(b"\n")
        for end in ended:
            yield b"".join([*start, end])
            start.clear()
        start.append(rest)


class Remote:
    def __init__(self, url: str, key: str) -> None:
        self._url, self._key = url, key
        self._client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=patience(10)),  # each operation has its own, on the server
            limits=httpx.Limits(max_connections=None),
            verify=httpx.create_ssl_context(),
            trust_env=False,
            headers={versions.HEADER: VERSION},
        )
        self._greeted = False
        self._tokens: dict[str, tuple[str, float]] = {}

    async def _greet(self) -> None:
        """Before the first request, which a server that checks no version would carry out."""
        response = await self._client.get(f"{self._url}/health")
        if not response.is_success:
            raise sockets.refusal(response.status_code, response.content)
        versions.check(client=VERSION, server=response.headers.get(versions.HEADER))
        self._greeted = True

    async def _secret(self, operation: ops.Operation[Any], *, fresh: bool) -> str:
        if not isinstance(operation, ops.InSandbox):
            return self._key
        token, renewal = self._tokens.get(operation.sandbox_id, ("", 0))
        if fresh or time.time() > renewal:
            issued = await self.call(ops.IssueToken(sandbox_id=operation.sandbox_id))
            now, token = time.time(), issued.token
            self._tokens = {name: entry for name, entry in self._tokens.items() if entry[1] > now}
            self._tokens[operation.sandbox_id] = token, now + issued.expires_in / 2
        return token

    def _address(self, operation: ops.Operation[Any]) -> tuple[str, dict[str, Any]]:
        """The URL, and the arguments that aren't in it."""
        arguments = operation.model_dump(mode="json", exclude_none=True)
        placed = {name: quote(str(arguments.pop(name)), safe="") for name in ops.in_route(operation.route)}
        return self._url + operation.route.format(**placed), arguments

    @contextlib.asynccontextmanager
    async def _request(self, operation: ops.Operation[Any]) -> AsyncIterator[httpx.Response]:
        """An answer of 200. A request is repeated only after a refusal, which means that nothing was done."""
        url, arguments = self._address(operation)
        parts: dict[str, Any] = {"json" if operation.method == "POST" else "params": arguments}
        if once := operation.shape == "upload":
            parts["content"] = operation.body
        try:
            if not self._greeted:
                await self._greet()
            for attempt in range(_ATTEMPTS):
                headers = {
                    "Authorization": f"Bearer {await self._secret(operation, fresh=once or attempt > 0)}"
                }
                async with self._client.stream(operation.method, url, headers=headers, **parts) as response:
                    if response.is_success:
                        yield response
                        return
                    refusal = _refusal(response.status_code, await response.aread())
                stale = refusal.status_code == 401 and operation.needs == "token" and not attempt
                if once or not (stale or refusal.code == "rate_limited"):
                    break
                await asyncio.sleep(0 if stale else 0.25 * 2**attempt)
            raise refusal
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise sockets.unreachable(url, error) from None

    async def call(self, operation: ops.Operation[T]) -> T:
        async with self._request(_with_local_settings(operation)) as response:
            return _parse(operation, await response.aread())

    def stream(self, operation: ops.Operation[Any]) -> AsyncGenerator[Any]:
        return self._duplex(operation) if operation.shape == "duplex" else self._download(operation)

    async def _download(self, operation: ops.Operation[Any]) -> AsyncGenerator[Any]:
        async with self._request(operation) as response:
            if operation.answer is bytes:
                async for chunk in response.aiter_bytes():
                    yield chunk
                return
            async for line in _lines(response):
                if line.startswith(b'{"error"'):
                    raise _refusal(response.status_code, line)
                yield _parse(operation, line)

    async def _duplex(self, operation: ops.Operation[Any]) -> AsyncGenerator[bytes]:
        socket = await sockets.connect(self._address(operation)[0], await self._secret(operation, fresh=True))

        async def send() -> None:
            with contextlib.suppress(WebSocketClosedError):
                async for chunk in operation.body:
                    await socket.write_message(chunk, binary=True)
                await socket.write_message(b"", binary=True)

        sending = asyncio.create_task(send())
        try:
            while isinstance(message := await socket.read_message(), bytes):
                yield message
        finally:
            sending.cancel()
            socket.close()

    async def close(self) -> None:
        await self._client.aclose()
