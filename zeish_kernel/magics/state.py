"""What one session's magics keep between cells."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol


class Ports(Protocol):
    """Carries a browser on the user's computer to ports of the session's machine."""

    async def forward(self, port: int) -> tuple[str, str]:
        """The link, and the command that makes it work from another computer."""

    async def stop_forwarding(self, port: int) -> None: ...


@dataclass
class MagicsState:
    ports: Ports | None = None
    builds: int = 0
    """How many images its guest has had built."""
    kept: set[str] = field(default_factory=set)
    """The kept packages that its machine has had."""
