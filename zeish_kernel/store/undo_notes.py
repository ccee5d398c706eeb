"""Notes of what each session's next %undo may need, which `store_limit` spares."""

from __future__ import annotations

from collections.abc import Container, Iterable

from zeish_kernel.store.store import Store


def write(store: Store, session: str, node_ids: Iterable[str]) -> None:
    """A session that can be restarted goes by its restart's key."""
    key, text = f"undo {store.owner} {session}", " ".join(node_ids) or None
    if store.note(key) != text:
        store.set_note(key, text)


def needed(store: Store, live_owners: Container[str]) -> set[str]:
    """A note counts while its process lives, and while its session's disk waits for a restart."""
    db, found = store.db.connection, set[str]()
    restarting = {name for (name,) in db.execute("SELECT name FROM refs WHERE kind = 'restart'")}
    for key, text in db.execute("SELECT key, value FROM notes WHERE key GLOB 'undo *'"):
        _, owner, session = key.split(" ", 2)
        if owner in live_owners or session in restarting:
            found.update(text.split())
    return found
