"""Keeps all scopes' automatic snapshots, the templates and the memory files within `store_limit`."""

from __future__ import annotations

from fnmatch import fnmatchcase

from zeish_kernel.base.locks import is_held
from zeish_kernel.store import gc, memory_files, undo_notes, usage
from zeish_kernel.store.store import Store
from zeish_kernel.store.usage import Item

_NEWEST = 2
_CACHES = {usage.MEMORY_FILES: 0, "templates": 1}


def enforce(store: Store, setting: int | None, scope: str = "") -> bool:
    """Drop the oldest until the rest fit. False if those of `scope`'s tenant can't. Call it after a collection."""
    usage.note_limit(store, setting)
    most, stuck = usage.limit(store, setting), set[str]()
    while True:
        found = usage.items(store)
        tenants = {tenant for item in found for tenant in item.tenants} - stuck
        over = [tenant for tenant in tenants if usage.limited_bytes(found, tenant) > most]
        # Another collection may not have folded yet what was dropped for it, and then more would go than must.
        if not over or is_held(store.folder / "gc.lock"):
            return usage.tenant_of(scope) not in stuck
        tenant = max(over)  # the home's user comes last, as the others may leave it templates
        theirs = [item for item in _droppable(store, found) if tenant in item.tenants]
        if _drop_some(store, theirs, usage.limited_bytes(found, tenant) - most):
            gc.collect(store)
        else:
            stuck.add(tenant)


def _drop_some(store: Store, found: list[Item], excess: int) -> bool:
    dropped = False
    # A memory file is made again in seconds, a template by a boot, and a snapshot never.
    order = sorted(found, key=lambda item: (_CACHES.get(item.kind, len(_CACHES)), item.used))
    for item in order:
        if excess > 0 and not item.is_ending and _drop(store, item):
            excess, dropped = excess - item.bytes, True
    # Where a kernel ended goes last, and one at a time, since several may share what they take.
    return dropped or any(_drop(store, item) for item in order if item.is_ending)


def give_way(store: Store, scopes: str, wanted: int) -> bool:
    """Drop the oldest automatic snapshots of a glob's scopes, for about so many bytes. Returns whether any went.

    Each kernel keeps its ending, and its next %undo.
    """
    theirs = (item for item in _droppable(store, usage.items(store)) if fnmatchcase(item.scope, scopes))
    dropped = False
    for item in sorted(theirs, key=lambda item: item.used):
        if wanted >= 0 and item.kind == "automatic" and not item.is_ending and _drop(store, item):
            wanted, dropped = wanted - item.bytes, True
    if dropped:
        gc.collect(store)
    return dropped


def _droppable(store: Store, found: list[Item]) -> list[Item]:
    db = store.db.connection
    live = {owner.name for owner in store.owners.glob("[!.]*") if is_held(owner)}
    needed = undo_notes.needed(store, live)
    # A kernel notes its next %undo only after the snapshot that moves it.
    newest: dict[tuple[str, str], list[str]] = {}
    for item in found:
        if item.kind == "automatic" and not item.is_ending and item.owner in live:
            newest.setdefault((item.owner, item.scope), []).append(item.id)
    needed.update(node for nodes in newest.values() for node in nodes[-_NEWEST:])
    # Dropping a template that a snapshot rests on would free nothing, and the last one used would only be built again.
    query = "SELECT nodes.id FROM nodes JOIN layers ON layers.parent = nodes.memory"
    templates = sorted((item for item in found if item.kind == "templates"), key=lambda item: item.used)
    needed |= {node for (node,) in db.execute(query)} & {item.id for item in templates}
    needed.update(item.id for item in templates[-1:])
    return [item for item in found if item.tenants and item.id not in needed]


def _drop(store: Store, item: Item) -> bool:
    """One that is in use stays."""
    if item.kind == usage.MEMORY_FILES:
        return memory_files.delete_if_idle(memory_files.cached_path(store, item.id))
    store.mirror.confirm("refs", f"{item.serial}-{item.id}")
    query = "DELETE FROM refs WHERE serial = ? AND node NOT IN (SELECT node FROM pins)"
    with store.needing_room(), store.db.transaction() as db:
        return bool(db.execute(query, (item.serial,)).rowcount)
