"""What a workspace needs of its two ends. Neither need be on Linux, or on the same computer."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import MachineError
from zeish_kernel.link import Reply
from zeish_kernel.settings import Settings

Say = Callable[[str], None]
"""Shows a line in the running cell."""


class User(Protocol):
    """The user's end: a `Runtime`, or a client of a server."""

    settings: Settings
    folder: Path
    notebook: Path | None

    @property
    def home(self) -> Home: ...

    def notify(self, text: str) -> None: ...


class Stream(Protocol):
    """A link's `Channel`."""

    async def send(self, data: dict[str, Any], *blobs: bytes) -> None: ...

    async def receive(self) -> Reply: ...

    def __aiter__(self) -> AsyncIterator[Reply]: ...


class Guest(Protocol):
    """The guest's end: a `Machine`, or what stands for one that runs on a server."""

    tasks: Tasks
    died: asyncio.Future[MachineError]

    def open(self, service: str, limit: int = ...) -> AbstractContextManager[Stream]: ...

    async def call(
        self,
        service: str,
        args: dict[str, Any] | None = None,
        *blobs: bytes,
        limit: int = ...,
        seconds: float | None = ...,
    ) -> Reply: ...
