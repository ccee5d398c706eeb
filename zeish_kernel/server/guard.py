"""Who may ask what, and how often."""

from __future__ import annotations

import asyncio
import hmac
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from zeish_kernel.api.exceptions import AuthenticationException, RateLimitException, SandboxException
from zeish_kernel.api.records import Token
from zeish_kernel.sandboxes.log import TOKEN
from zeish_kernel.server.keys import DEFAULT_TENANT, ID_LENGTH, digest
from zeish_kernel.server.tenants import Tenants

OWN_KEY, NO_KEY = "ZEISH_API_KEY", "public"
"""In place of a stored key's id."""
_LASTING = "zeish_"
_MAX_CLIENTS = 10_000
_MAX_REPLAYS = 1000
_REPLAY_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Caller:
    tenant: str
    key_id: str
    signer: bytes = field(default=b"", repr=False)
    """What its tokens are signed with, so that they end with its key."""


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))


class Credentials:
    """Keys; short-lived tokens, which end with this process too; and lasting ones.

    A token of a stored key begins with that key's id.
    """

    def __init__(self, tenants: Tenants, own_key: str, token_seconds: int) -> None:
        self._tenants = tenants
        self._own_key = own_key
        self._own = [Caller(DEFAULT_TENANT, OWN_KEY, own_key.encode())] * bool(own_key)
        self._secret = os.urandom(32).hex()
        self._seconds = token_seconds

    def _stored(self, start: str) -> list[Caller]:
        key = self._tenants.roster.keys.get(key_id := start[:ID_LENGTH])
        return [Caller(key.tenant, key_id, key.sha256.encode())] if key else []

    def callers(self, tenant: str) -> list[Caller]:
        stored = (caller for key_id in self._tenants.roster.keys for caller in self._stored(key_id))
        return [caller for caller in (*self._own, *stored) if caller.tenant == tenant]

    def _signature(self, caller: Caller, purpose: str, subject: str) -> str:
        signed = f"{purpose}\0{self._tenants.host(caller.tenant).realm}\0{subject}".encode(errors="replace")
        signature = hmac.digest(caller.signer, signed, "sha256").hex()
        return signature if caller.key_id == OWN_KEY else caller.key_id + signature[ID_LENGTH:]

    def _signer(self, signature: str, purpose: str, subject: str) -> Caller | None:
        callers = (*self._own, *self._stored(signature))
        return next(
            (one for one in callers if _same(signature, self._signature(one, purpose, subject))), None
        )

    def issue(self, caller: Caller, sandbox_id: str) -> Token:
        expiry = str(int((time.time() + self._seconds) * 1000))
        return Token(f"{expiry}.{self._signature(caller, self._secret + expiry, sandbox_id)}", self._seconds)

    def lasting(self, caller: Caller, purpose: str, subject: str) -> str:
        return _LASTING + self._signature(caller, purpose, subject)

    def by_lasting(self, token: str, purpose: str, subject: str) -> Caller | None:
        return (
            self._signer(token.removeprefix(_LASTING), purpose, subject)
            if token.startswith(_LASTING)
            else None
        )

    def hide(self, text: str) -> str:
        """Without the server's own key, and without what looks like a tenant's or like any token."""
        return TOKEN.sub("[hidden]", text.replace(self._own_key, "[hidden]") if self._own_key else text)

    def holds_secret(self, text: str) -> bool:
        return self.hide(text) != text

    def check_key(self, given: str, how: str) -> Caller:
        hashed = digest(given)
        for caller in (*self._own, *self._stored(hashed)):
            if _same(given if caller.key_id == OWN_KEY else hashed, caller.signer.decode()):
                return caller
        raise AuthenticationException("The key is missing or wrong", f"send a key of this server's as {how}")

    def check(self, authorization: str, sandbox_id: str | None) -> Caller:
        """With a sandbox's id only its token passes, and without one only a key."""
        scheme, _, given = authorization.partition(" ")
        given = given.strip() if scheme.lower() == "bearer" else ""
        if sandbox_id is None:
            return self.check_key(given, "`Authorization: Bearer $ZEISH_API_KEY`")
        (expiry, _, signature), cure = (
            given.partition("."),
            "get one from POST /api/v1/sandboxes/{sandbox_id}/token",
        )
        if not (caller := self._signer(signature, self._secret + expiry, sandbox_id)):
            raise AuthenticationException("The token is missing, or is not this sandbox's", cure)
        if int(expiry) < time.time() * 1000:
            raise AuthenticationException("The token has expired", cure)
        return caller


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
