"""The host's side of each magic, and how its result looks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zeish_kernel.magics.state import MagicsState

if TYPE_CHECKING:
    from zeish_kernel.kernel.cell import Cell
    from zeish_kernel.kernel.session import Session
    from zeish_kernel.link import Reply


class Magics(MagicsState):
    """Serves one session's magics. A start doesn't wait for their imports."""

    async def __call__(self, session: Session, cell: Cell, request: Reply) -> Reply | None:
        from zeish_kernel.magics.handlers import Request

        return await Request(self, session, cell, request.blobs).serve(request.data)
