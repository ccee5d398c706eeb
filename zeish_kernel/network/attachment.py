"""What a network needs of the machine that it is attached to."""

from __future__ import annotations

import asyncio
from typing import Any, Protocol

from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import MachineError
from zeish_kernel.link import Channel, Reply
from zeish_kernel.runtime import Runtime
from zeish_kernel.vmm.launch import Launcher


class AttachedMachine(Protocol):
    """The part of `Machine` that a network uses, which is described there."""

    runtime: Runtime
    launcher: Launcher
    tasks: Tasks
    died: asyncio.Future[MachineError]

    @property
    def role(self) -> str: ...

    def announce(self, text: str) -> None: ...

    def open(self, service: str, limit: int = ...) -> Channel: ...

    async def call(self, service: str, args: dict[str, Any] | None = None) -> Reply: ...
