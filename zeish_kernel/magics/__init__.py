"""The host's side of each magic, and how its result looks."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zeish_kernel.kernel.cell import Cell
    from zeish_kernel.kernel.session import Session
    from zeish_kernel.link import Reply


async def serve(session: Session, cell: Cell, request: Reply) -> Reply | None:
    """What a session is given to serve its magics with. A start doesn't wait for their imports."""
    from zeish_kernel.magics.handlers import Magics

    return await Magics(session, cell, request.blobs).serve(request.data)
