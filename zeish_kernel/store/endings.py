"""Where a scope's last few kernels ended, or would end if they were killed now."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass

from zeish_kernel.base.locks import is_held
from zeish_kernel.store import names
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store

MOST = 3
"""For each scope. A glance at a notebook must not cost it the state from before."""


@dataclass(frozen=True)
class Ending:
    id: str
    """Its history's."""
    time: float
    history: str
    owner: str = ""
    """The store's handle of a kernel that hadn't ended yet."""
    exact: bool = False
    """It was saved as it shut down."""


def _prefix(scope: str) -> str:
    return f"ended {json.dumps(scope)} "


def _notes(store: Store, scope: str) -> list[tuple[str, str]]:
    """Each one's id and text, the newest first."""
    query = "SELECT substr(key, length(?1) + 1), value FROM notes WHERE key > ?1 AND key < ?1 || '~' ORDER BY used DESC"
    return list(store.db.connection.execute(query, (_prefix(scope),)))


def keep(store: Store, scope: str, ending: Ending, snapshots: list[str]) -> None:
    """Hold the first of these snapshots that the scope has. It is on disk before the last one is let go."""
    with store.needing_room(), store.db.transaction():
        own = names.reachable(store, scope, templates=False)
        if not (node := next((snapshot for snapshot in snapshots if snapshot in own), None)):
            return
        store.set_note(_prefix(scope) + ending.id, json.dumps(asdict(ending)))
    store.sync()
    with store.needing_room(), store.db.transaction():
        if node in names.reachable(store, scope, templates=False):  # or a later one has replaced it
            names.add(store, Ref(scope, "ended", ending.id), node)
        for older, _ in _notes(store, scope)[MOST:]:
            names.drop(store, Ref(scope, "ended", older))
            store.set_note(_prefix(scope) + older, None)


def last(store: Store, scope: str, besides: str) -> Ending | None:
    """The newest whose kernel no longer runs."""
    for id, text in _notes(store, scope):
        with contextlib.suppress(ValueError, TypeError):
            ending = Ending(**json.loads(text))
            if id != besides and not (ending.owner and is_held(store.owners / ending.owner)):
                return ending
    return None


def move(store: Store, source: str, destination: str) -> None:
    """Inside the transaction that gives their snapshots to another scope."""
    for id, _ in _notes(store, source):
        keys = _prefix(destination) + id, _prefix(source) + id
        store.db.connection.execute("UPDATE OR REPLACE notes SET key = ? WHERE key = ?", keys)
