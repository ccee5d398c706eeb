"""A WebSocket to a server, for forwarded ports and for remote kernels."""

from __future__ import annotations

import json

from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.websocket import WebSocketClientConnection, WebSocketError, WebSocketProtocol, websocket_connect

from zeish_guest import wire
from zeish_kernel.api import versions
from zeish_kernel.api.exceptions import AuthenticationException, SandboxException, from_code
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.version import VERSION

MAX_MESSAGE = wire.MAX_MESSAGE + wire.MAX_FRAME


def unreachable(url: str, error: Exception) -> SandboxException:
    return SandboxException(
        f"The server at {url.partition('/api/v1')[0]} can't be reached ({str(error) or type(error).__name__})",
        "check ZEISH_API_URL, and that `zeish serve` runs there",
    )


def refusal(status: int, body: bytes) -> SandboxException:
    """The exception that a server's error answer stands for."""
    try:
        error = json.loads(body)["error"]
        return from_code(error["code"], error["cause" if error["cure"] else "message"], error["cure"])
    except (ValueError, KeyError, TypeError):
        if status == 401:
            return AuthenticationException("The server refused the key", "set ZEISH_API_KEY to the server's")
        return SandboxException(f"The server answered with status {status}", "check ZEISH_API_URL")


def widen(protocol: WebSocketProtocol | None) -> None:
    """tornado's stream closes at a message of 100 MiB, whatever limit the WebSocket was given."""
    if protocol and protocol.stream:
        protocol.stream.max_buffer_size = 2 * MAX_MESSAGE


async def connect(url: str, secret: str, ping_seconds: float | None = None) -> WebSocketClientConnection:
    """With `ping_seconds`, it closes once the server has been silent for so long after a ping."""
    trust = None
    if url.startswith("https:"):
        import httpx

        trust = httpx.create_ssl_context()
    request = HTTPRequest(
        "ws" + url.removeprefix("http"),
        headers={"Authorization": f"Bearer {secret}", versions.HEADER: VERSION},
        ssl_options=trust,
        connect_timeout=patience(10),
        request_timeout=patience(20),
    )
    try:
        connection = await websocket_connect(
            request, ping_interval=ping_seconds, ping_timeout=ping_seconds, max_message_size=MAX_MESSAGE
        )
    except HTTPClientError as error:
        if not error.response:
            raise unreachable(url, error) from None
        raise refusal(error.code, error.response.body) from None
    except (OSError, WebSocketError, ValueError) as error:
        raise unreachable(url, error) from None
    assert connection.headers is not None
    try:
        versions.check(client=VERSION, server=connection.headers.get(versions.HEADER))
    except SandboxException:
        connection.close()
        raise
    widen(connection.protocol)
    return connection
