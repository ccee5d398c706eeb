"""One sandbox as its host holds it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from zeish_kernel.api.exceptions import SandboxException, SandboxNotRunningException
from zeish_kernel.api.operations import Operation, adapter
from zeish_kernel.api.records import Lifecycle, SandboxInfo, SandboxMetrics, SandboxState
from zeish_kernel.base import guest_names
from zeish_kernel.base.text import encodable
from zeish_kernel.kernel.execution import Room
from zeish_kernel.kernel.session import Cures, Session
from zeish_kernel.link import Reply
from zeish_kernel.machine.machine import Machine
from zeish_kernel.sandboxes.log import Log
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.sandboxes.paused import Paused
from zeish_kernel.settings.secrets import PLACEHOLDER

CURES = Cures(
    dead_machine="restore a snapshot, or create another sandbox",
    broken_python="undo what broke it with a command, or restore a snapshot",
)


@dataclass
class Meter:
    readings: deque[SandboxMetrics] = field(default_factory=lambda: deque(maxlen=720))
    sampling: asyncio.Task[None] | None = None
    ticks: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each who reads it, the guest's CPU time at the last reading: in all, and idle."""


@dataclass
class Box:
    info: SandboxInfo
    origin: Origin
    session: Session
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while its session is replaced or paused."""
    recording: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while a pause writes its record, or a kill removes it."""
    last_pause: Paused | None = None
    """The record that it woke from."""
    expiry: asyncio.TimerHandle | None = None
    meter: Meter = field(default_factory=Meter)
    log: Log = field(default_factory=Log)
    output_room: Room = field(default_factory=Room)
    """Its running cells share this."""
    has_to_tell: bool = False
    """It went back, and no call has said so yet."""
    greeted: dict[str, str] = field(default_factory=dict)
    """For each context, the id of the last machine in which it got `languages.greeting`."""
    last_step: tuple[str, str] = "", ""
    """For a notebook's clone: the id of the machine that took the last, and its own."""
    shut_down: Callable[[], object] | None = None
    """For a notebook's own session, which is no sandbox: has its front end it."""

    @property
    def live(self) -> Session:
        if self.info.state == SandboxState.PAUSED:
            raise paused(self.info.sandbox_id)
        if ended := self.session.ended:
            back = ". Connecting to it goes back to its last pause" if self.last_pause else ""
            raise SandboxNotRunningException(ended.cause, (ended.cure or CURES.dead_machine) + back)
        return self.session

    @property
    def machine(self) -> Machine:
        return self.live.machine

    def describe(self) -> None:
        """Bring its `info` in line with its present machine."""
        platform, info = self.session.machine.platform, self.info
        info.cpu_count, info.vmm = platform.hardware.vcpus, platform.vmm.name
        info.memory_mb, info.disk_mb = platform.hardware.memory >> 20, platform.hardware.disk >> 20

    def hide(self, others: Iterable[str] = ()) -> None:
        """Keep the values of its variables and secrets out of its log."""
        chosen = self.session.runtime.settings
        values = (value for value in chosen.variables().values() if PLACEHOLDER not in value)
        self.log.hide([*others, *values, *(secret.credential for secret in chosen.secrets)])

    async def log_traffic(self) -> None:
        self.log.add_traffic("secret", self.session.runtime.secret_uses)
        if self.session.running:
            self.log.add_traffic("refused", await asyncio.to_thread(self.session.machine.network.refused))


def new_info(template: str, metadata: dict[str, str], lifecycle: Lifecycle) -> SandboxInfo:
    name, now = os.urandom(10).hex(), datetime.now(UTC)
    return SandboxInfo(
        name, template, dict(metadata), now, None, SandboxState.RUNNING, 0, 0, "", lifecycle=lifecycle
    )


def paused(sandbox_id: str) -> SandboxNotRunningException:
    return SandboxNotRunningException(f"Sandbox {sandbox_id} is paused", "connect to it, which resumes it")


def plain(value: Any, spell: Callable[[str], str] = str) -> Any:
    """A guest's JSON without lone surrogates, which no encoder further on would take. `spell` sees its text first."""
    if isinstance(value, str):
        return encodable(spell(value))
    if spell is str:
        with contextlib.suppress(ValueError):  # the quickest way to learn that it has none
            to_json(value)
            return value
    return _respelled(value, lambda text: encodable(spell(text)))


def checked(kind: Any, value: Any, spell: Callable[[str], str] = str) -> Any:
    """A guest's answer as one of our records."""
    try:
        return adapter(kind).validate_python(plain(value, spell))
    except (ValidationError, RecursionError):
        raise SandboxException(
            "The guest's answer makes no sense", "restore or replace the sandbox"
        ) from None


def answer(operation: Operation[Any], reply: Reply) -> Any:
    return checked(operation.answer, reply.data.get("items", reply.data), guest_names.from_guest)


def arguments(operation: Operation[Any]) -> dict[str, Any]:
    """An operation's own arguments, which the guest's service takes under the same names."""
    return dict(_respelled(operation.model_dump(exclude={"sandbox_id", "data"}), guest_names.to_guest))


def _respelled(value: Any, spell: Callable[[str], str]) -> Any:
    text = json.dumps(value, ensure_ascii=False)
    return value if (spelled := spell(text)) == text else json.loads(spelled)
