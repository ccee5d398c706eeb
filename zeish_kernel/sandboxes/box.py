"""One sandbox as its host holds it."""

from __future__ import annotations

import asyncio
import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from zeish_kernel.api.exceptions import SandboxException, SandboxNotRunningException
from zeish_kernel.api.operations import Operation, adapter
from zeish_kernel.api.records import SandboxInfo, SandboxState
from zeish_kernel.kernel.kernel import Kernel
from zeish_kernel.link import Reply
from zeish_kernel.machine.machine import Machine


@dataclass
class Origin:
    """What a sandbox and its clones were made with. A paused one's settings are worked out again from it."""

    scope: str
    folder: str
    settings: dict[str, Any]
    timeout: float


@dataclass
class Box:
    info: SandboxInfo
    origin: Origin
    kernel: Kernel
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while its kernel is replaced."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held for each cell, with the variables set for it."""
    expiry: asyncio.TimerHandle | None = None
    ticks: tuple[int, int] = (0, 0)
    """The guest's CPU time at the last reading: in all, and idle."""

    @property
    def live(self) -> Kernel:
        if self.info.state == SandboxState.PAUSED:
            raise paused(self.info.sandbox_id)
        if ended := self.kernel.ended:
            cause = str(ended).partition(": restart")[0].partition(", and restart")[0].rstrip(".")
            raise SandboxNotRunningException(f"{cause}", "restore a snapshot, or create another sandbox")
        return self.kernel

    @property
    def machine(self) -> Machine:
        return self.live.session.machine


def paused(sandbox_id: str) -> SandboxNotRunningException:
    return SandboxNotRunningException(f"Sandbox {sandbox_id} is paused", "connect to it, which resumes it")


def plain(value: Any) -> Any:
    """A guest's JSON without lone surrogates, which no encoder further on would take."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def checked(kind: Any, value: Any) -> Any:
    """A guest's answer as one of our records."""
    try:
        return adapter(kind).validate_python(plain(value))
    except (ValidationError, RecursionError):
        raise SandboxException(
            "The guest's answer makes no sense", "restore or replace the sandbox"
        ) from None


def answer(operation: Operation[Any], reply: Reply) -> Any:
    return checked(operation.answer, reply.data.get("items", reply.data))


def arguments(operation: Operation[Any]) -> dict[str, Any]:
    """An operation's own arguments, which the guest's service takes under the same names."""
    return operation.model_dump(exclude={"sandbox_id", "data"})
