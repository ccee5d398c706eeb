"""Operations that no server offers, and all operations over a control socket, which is the same user's alone."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any, TypeVar

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import SandboxNotFoundException, from_code, translated
from zeish_kernel.base import control
from zeish_kernel.base.control import Json, Target
from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import as_error
from zeish_kernel.errors import RequestRefused

T = TypeVar("T")


class CreateHere(ops.CreateSandbox):
    """With a `notebook`, `template` is one of its snapshots. Without that, the sandbox is a clone of its present."""

    notebook: str | None = None
    branch: ops.Name | None = None
    """What the notebook's history calls its work."""
    owner: str = ""
    """An undo takes back the writes of all sandboxes that have had this one. By default, only its own."""
    is_fork: bool = False


class WakeSandbox(ops.ResumeSandbox):
    """For a caller that can't pass `went_back_to` on, so that the next call says it."""


class PauseBusy(ops.PauseSandbox):
    """It waits for no cell. Those that run go on after the wake."""


class SavePresent(ops.OnSandbox[str]):
    """The id of a snapshot of a notebook's kernel."""

    answer = str


class ReportFiles(ops.OnSandbox[str]):
    """Where its files have gone since the last report, and what awaits the user. `written` is always named."""

    written: str = ""


async def serve(backend: ops.Backend, request: Json, **replaced: str) -> AsyncGenerator[bytes]:
    try:
        kinds: list[type[ops.Operation[Any]]] = [*ops.ALL, SavePresent]
        kind = {kind.__name__: kind for kind in kinds}[request["operation"]]
        operation = kind.model_validate_json(json.dumps(request["arguments"] | replaced))
        dump = ops.adapter(operation.answer).dump_json
        if operation.shape == "call":
            yield dump(await backend.call(operation))
        else:
            async with contextlib.aclosing(backend.stream(operation)) as items:
                async for item in items:
                    yield dump(item)
    except Exception as failure:
        error = translated(as_error(failure))
        yield json.dumps(
            {"error": [error.code, error.cause if error.cure else str(error), error.cure]}
        ).encode()


class Neighbour:
    """A `Backend` in another process of this user's."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def _gone(self) -> SandboxNotFoundException:
        return SandboxNotFoundException(f"The process of {self._target.label} has ended.")

    async def stream(self, operation: ops.Operation[T]) -> AsyncGenerator[T]:
        request = {"operation": type(operation).__name__, "arguments": operation.model_dump(mode="json")}
        try:
            async with contextlib.aclosing(control.ask(Path(self._target.socket), request)) as lines:
                async for line in lines:
                    if line.startswith(b'{"error"'):
                        raise from_code(*json.loads(line)["error"])
                    yield ops.adapter(operation.answer).validate_json(line)
        except OSError:
            raise self._gone() from None

    async def call(self, operation: ops.Operation[T]) -> T:
        answers: list[Any] = [answer async for answer in self.stream(operation)]
        if not answers:
            raise self._gone()
        answer: T = answers[0]
        return answer

    async def close(self) -> None:
        pass


async def find(home: Home, text: str, scope: str = "") -> Target | None:
    """By its label, its notebook's path or `scope`, or the start of its id or its machine's."""
    path, listed = Path(text).expanduser().resolve(), await control.targets(home)

    def is_meant(one: Target) -> bool:
        by_path = (
            one.role != "sandbox" and Path(one.label).is_absolute() and Path(one.label).resolve() == path
        )
        by_id = len(text) >= 4 and (one.id.startswith(text) or one.machine.startswith(text))
        return by_path or by_id or text == one.label

    # A notebook that has been renamed has its scope still, and its old path may be another's by now.
    found = [one for one in listed if scope and one.scope == scope] or list(filter(is_meant, listed))
    if found[1:]:
        ids = ", ".join((one.machine or one.id)[:8] for one in found)
        raise RequestRefused(
            f"{text} may mean each of {ids}", "give one of these ids, which `zeish ps` shows"
        )
    return found[0] if found else None
