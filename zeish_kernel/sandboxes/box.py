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
from zeish_kernel.kernel.session import Cures, Session
from zeish_kernel.link import Reply
from zeish_kernel.machine.machine import Machine

CURES = Cures(
    dead_machine="restore a snapshot, or create another sandbox",
    broken_python="undo what broke it with a command, or restore a snapshot",
)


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
    session: Session
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while its session is replaced."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held for each cell on a machine from an earlier release, with the variables set for it."""
    expiry: asyncio.TimerHandle | None = None
    ticks: tuple[int, int] = (0, 0)
    """The guest's CPU time at the last reading: in all, and idle."""

    @property
    def live(self) -> Session:
        if self.info.state == SandboxState.PAUSED:
            raise paused(self.info.sandbox_id)
        if ended := self.session.ended:
            raise SandboxNotRunningException(ended.cause, ended.cure or CURES.dead_machine)
        return self.session

    @property
    def machine(self) -> Machine:
        return self.live.machine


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
