"""Calls in both directions between a remote kernel's client and its server, within `call` frames.

Each has a JSON object and any bytes. The object is one of `{call, id, args}`, `{call, args}` for a call that
wants no answer, `{answer: id, args}`, `{failed: id, args}` and `{cancel: id}`.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from zeish_guest import wire
from zeish_kernel.base.tasks import Tasks, as_error, log
from zeish_kernel.errors import GuestError, MachineError, RequestRefused, ZeishError
from zeish_kernel.kernel.message import Json
from zeish_kernel.link import Reply

Handler = Callable[[Reply], Awaitable[Reply | Json | None]]
_MOST_AT_ONCE = 4096


def _packed(error: ZeishError) -> Json:
    kind = error.kind if isinstance(error, GuestError) else None
    return {
        "cause": error.cause,
        "cure": error.cure,
        "kind": kind,
        "machine": isinstance(error, MachineError),
    }


def _unpacked(facts: Json) -> ZeishError:
    cause, cure = str(facts.get("cause")), str(facts.get("cure") or "")
    cause += "" if cure else "."
    if isinstance(kind := facts.get("kind"), str):
        return GuestError(cause, kind, cure=cure)
    return (MachineError if facts.get("machine") else RequestRefused)(cause, cure)


class Calls:
    def __init__(self, send: Callable[[bytes], None], served: object) -> None:
        """`send` must keep the order. The other side may call the methods of `served` that begin with `on_`."""
        self._send = send
        self._served = served
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._serving: dict[int | None, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._failure: ZeishError | None = None

    def tell(self, name: str, **args: Any) -> None:
        if not self._failure:
            self._send(wire.encode({"call": name, "args": args}))

    async def call(self, name: str, *blobs: bytes, **args: Any) -> Reply:
        """Cancelling it cancels the work on the other side."""
        if self._failure:
            raise self._failure
        number = next(self._numbers)
        answer: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting[number] = answer
        try:
            self._send(wire.encode({"call": name, "id": number, "args": args}, *blobs))
            return await answer
        except asyncio.CancelledError:
            self._send(wire.encode({"cancel": number}))
            raise
        finally:
            del self._waiting[number]

    def received(self, message: bytes) -> None:
        """Raises `wire.ProtocolError`."""
        data, blobs = wire.decode(message)
        match data:
            case {"call": str(name), "args": dict(args)} if len(self._serving) < _MOST_AT_ONCE:
                number = data["id"] if isinstance(data.get("id"), int) else None
                task = self._tasks.spawn(self._serve(name, number, Reply(args, blobs)))
                if number is not None:
                    self._serving[number] = task
                    task.add_done_callback(lambda _: self._serving.pop(number, None))
            case {"answer": int(number), "args": dict(args)}:
                if (answer := self._waiting.get(number)) and not answer.done():
                    answer.set_result(Reply(args, blobs))
            case {"failed": int(number), "args": dict(args)}:
                if (answer := self._waiting.get(number)) and not answer.done():
                    answer.set_exception(_unpacked(args))
            case {"cancel": int(number)}:
                if number in self._serving:
                    self._serving[number].cancel()
            case _:
                raise wire.ProtocolError("a call that makes no sense, or too many at once")

    async def _serve(self, name: str, number: int | None, request: Reply) -> None:
        try:
            handler: Handler | None = getattr(self._served, f"on_{name}", None)
            if not handler:
                raise RequestRefused(f"The other side has no call `{name[:80]}`.")
            result = await handler(request)
            data, blobs = result if isinstance(result, Reply) else (result or {}, [])
            answer = wire.encode({"answer": number, "args": data}, *blobs)
        except Exception as failure:
            error = as_error(failure)
            log.info("`%s` failed: %s", name[:80], error)
            answer = wire.encode({"failed": number, "args": _packed(error)})
        if number is not None:
            self._send(answer)

    def fail(self, error: ZeishError) -> None:
        """The other side is gone."""
        self._failure = error
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(error)

    async def close(self) -> None:
        await self._tasks.cancel()
