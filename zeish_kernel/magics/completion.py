"""Tab completion of snapshots' names. The host does it, since only the host knows them."""

from __future__ import annotations

import re

from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.session import Session
from zeish_kernel.store import names

_WANTS_NAME = re.compile(
    r"\s*%(?:restore|snapshots? +rm|diff(?: +\S+)?|(?:recover|%fork) (?:.* )?--from) +([\w.-]*)"
)


def typed(request: Json) -> str | None:
    """The start of a name, if a `complete_request`'s cursor is after one."""
    code, cursor = request.get("code"), request.get("cursor_pos")
    if not isinstance(code, str) or type(cursor) is not int:
        return None
    match = _WANTS_NAME.fullmatch(code[:cursor].rpartition("\n")[2][:1000])
    return match[1] if match else None


async def complete(session: Session, start: str, cursor: int) -> Json:
    store = session.runtime.store
    known = await store.call(names.listed, store, session.timeline.scope)
    matches = [name for name in known if name.startswith(start)]
    place = {"cursor_start": cursor - len(start), "cursor_end": cursor}
    kinds = [
        {"text": name, "type": "snapshot", "start": cursor - len(start), "end": cursor} for name in matches
    ]
    return {"status": "ok", "matches": matches, **place, "metadata": {"_jupyter_types_experimental": kinds}}
