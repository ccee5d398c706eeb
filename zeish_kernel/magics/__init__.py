"""The host's side of each magic, and how its result looks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from zeish_kernel.kernel.cell import Cell
    from zeish_kernel.kernel.message import Json
    from zeish_kernel.kernel.session import Session
    from zeish_kernel.link import Reply


class Ports(Protocol):
    """Carries a browser on the user's computer to ports of the session's machine."""

    async def forward(self, port: int) -> tuple[str, str]:
        """The link, and the command that makes it work from another computer."""

    async def stop_forwarding(self, port: int) -> None: ...


@dataclass
class Magics:
    """Serves one session's magics, and holds what they keep between cells. A start doesn't wait for their imports."""

    ports: Ports | None = None
    builds: int = 0
    """How many images its guest has had built."""
    kept: set[str] = field(default_factory=set)
    """The kept packages that its machine has had."""
    fork_tables: dict[str, Json] = field(default_factory=dict)
    """The last forks' results as the panel shows them, by id."""

    async def __call__(self, session: Session, cell: Cell, request: Reply) -> Reply | None:
        from zeish_kernel.magics.handlers import Request

        return await Request(self, session, cell, request.blobs).serve(request.data)
