"""Who may ask what, and how often."""

from __future__ import annotations

import asyncio
import hmac
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any

from zeish_kernel.api.exceptions import AuthenticationException, RateLimitException, SandboxException
from zeish_kernel.api.records import Token
from zeish_kernel.sandboxes.log import TOKEN

_LASTING = "zeish_"
_MAX_CLIENTS = 10_000
_MAX_REPLAYS = 1000
_REPLAY_SECONDS = 24 * 3600


class Credentials:
    """The key; short-lived tokens, signed with a secret of this process; and lasting ones, signed with the key."""

    def __init__(self, key: str, token_seconds: int, realm: str = "") -> None:
        self._realm = realm
        self._key = key.encode()
        self._secret = os.urandom(32)
        self._seconds = token_seconds

    def _token(self, sandbox_id: str, expiry: str) -> str:
        signed = f"{expiry}.{sandbox_id}".encode(errors="replace")
        return f"{expiry}.{hmac.digest(self._secret, signed, 'sha256').hex()}"

    def issue(self, sandbox_id: str) -> Token:
        return Token(self._token(sandbox_id, str(int((time.time() + self._seconds) * 1000))), self._seconds)

    def lasting(self, purpose: str, sandbox_id: str) -> str:
        """A token for one purpose and one sandbox. It outlives a restart with the same key and name."""
        signed = f"{purpose}\0{self._realm}\0{sandbox_id}".encode(errors="replace")
        return _LASTING + hmac.digest(self._key, signed, "sha256").hex()

    def is_lasting(self, purpose: str, sandbox_id: str, given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), self.lasting(purpose, sandbox_id).encode())

    def holds_secret(self, text: str) -> bool:
        """Whether a text has the key in it, or what looks like any sandbox's token."""
        return bool(TOKEN.search(text)) or self._key.decode() in text

    def check_key(self, given: str, how: str) -> None:
        if not hmac.compare_digest(given.encode(errors="replace"), self._key):
            raise AuthenticationException(
                "The key is missing or wrong", f"send the server's ZEISH_API_KEY as {how}"
            )

    def check(self, authorization: str, sandbox_id: str | None) -> None:
        """With a sandbox's id only its token passes, and without one only the key."""
        scheme, _, given = authorization.partition(" ")
        given = given.strip() if scheme.lower() == "bearer" else ""
        if sandbox_id is None:
            return self.check_key(given, "`Authorization: Bearer KEY`")
        expiry, cure = given.partition(".")[0], "get one from POST /api/v1/sandboxes/{sandbox_id}/token"
        expected = self._token(sandbox_id, expiry)
        if not hmac.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace")):
            raise AuthenticationException("The token is missing, or is not this sandbox's", cure)
        if int(expiry) < time.time() * 1000:
            raise AuthenticationException("The token has expired", cure)


class RateLimit:
    """A bucket for each client, which holds two seconds' worth of requests."""

    def __init__(self, per_second: int) -> None:
        self._rate = per_second
        self._buckets: OrderedDict[object, tuple[float, float]] = OrderedDict()

    def spend(self, client: object) -> None:
        now, full = time.monotonic(), 2.0 * self._rate
        left, then = self._buckets.pop(client, (full, now))
        left = min(full, left + (now - then) * self._rate)
        self._buckets[client] = left - (left >= 1), now
        if len(self._buckets) > _MAX_CLIENTS:
            self._buckets.popitem(last=False)
        if left < 1:
            raise RateLimitException(
                f"This server takes {self._rate} requests a second from a client", "slow down"
            )


class KeyReused(SandboxException):
    code, status_code = "idempotency_key_reused", 422


class Replays:
    """Work done under an idempotency key. It survives its client's disconnect, and a failure is forgotten."""

    def __init__(self) -> None:
        self._work: OrderedDict[str, tuple[int, float, asyncio.Task[Any]]] = OrderedDict()

    async def once(self, key: str, request: str, start: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        if key not in self._work or time.monotonic() > self._work[key][1]:
            task = asyncio.create_task(start())
            task.add_done_callback(
                lambda _: (task.cancelled() or task.exception()) and self._work.pop(key, None)
            )
            self._work[key] = hash(request), time.monotonic() + _REPLAY_SECONDS, task
            if len(self._work) > _MAX_REPLAYS:
                self._work.popitem(last=False)
        first, _, task = self._work[key]
        if first != hash(request):
            raise KeyReused("That Idempotency-Key came with another request before", "use a new key")
        return await asyncio.shield(task)
