"""What takes the store's space. A layer that several snapshots rest on counts for the first that would keep it."""

from __future__ import annotations

import contextlib
import re
import shutil
from dataclasses import dataclass, field
from typing import Any

from zeish_kernel.store import memory_files
from zeish_kernel.store.store import Store

KINDS = {
    "template": "templates",
    "name": "named",
    "held": "held",
    "kept": "kept",
    "restart": "restarts",
    "ended": "automatic",
    "auto": "automatic",
}
"""By the kind of reference, in the order in which they claim layers."""
MEMORY_FILES, RUNNING = "memory files", "running"
_TENANT = re.compile(r"(?:api|remote)@([^@]+)@-")
_RAISED = "store_limit"
_SHARE_OF_THE_DISK, _LEAST_LIMIT = 10, 2 << 30


@dataclass
class Item:
    """A reference, a pinned node or a memory file."""

    kind: str
    scope: str
    id: str
    """Its node's, or for a memory file its layer's."""
    bytes: int
    used: float = 0
    owner: str = ""
    serial: int = 0
    is_ending: bool = False
    tenants: set[str] = field(default_factory=set)
    """Whose `store_limit` counts it."""


def tenant_of(scope: str) -> str:
    """Each tenant of a server has a `store_limit` to itself. The home's own user is the empty one."""
    return match[1] if (match := _TENANT.match(scope)) else ""


def items(store: Store) -> list[Item]:
    with store.db.transaction() as db:
        layers = {row[0]: row[1:] for row in db.execute("SELECT id, parent, bytes FROM layers")}
        heads = {row[0]: row[1:] for row in db.execute("SELECT id, memory, disk FROM nodes")}
        rows = db.execute("SELECT kind, scope, node, used, owner, serial FROM refs ORDER BY serial")
        pinned = db.execute("SELECT DISTINCT node FROM pins")
    order = sorted(rows, key=lambda row: list(KINDS).index(row[0]))
    found = [
        Item(KINDS[kind], scope, node, 0, used, owner, serial, kind == "ended")
        for kind, scope, node, used, owner, serial in order
    ]
    found += [Item(RUNNING, "", node, 0) for (node,) in pinned]
    _share_out([item for item in found if item.id in heads], heads, layers)
    for item in found:
        for layer in heads.get(item.id, ()):
            while layer in layers:
                layer, size = layers.pop(layer)
                item.bytes += size
    for layer in memory_files.layers(store):
        with contextlib.suppress(FileNotFoundError):
            stat = memory_files.cached_path(store, layer).stat()
            found.append(item := Item(RUNNING, "", layer, stat.st_blocks * 512, stat.st_atime))
            if stat.st_nlink == 1:  # each machine has a link
                item.kind, item.tenants = MEMORY_FILES, {""}
    return found


def _share_out(found: list[Item], heads: dict[str, Any], layers: dict[str, Any]) -> None:
    """A template counts for those whose automatic snapshots rest on it, or for the home's user if nothing does."""
    templates = {heads[item.id][0]: item for item in found if item.kind == "templates"}
    idle = dict(templates)
    for item in (item for item in found if item.kind != "templates"):
        if item.kind == "automatic":
            item.tenants = {tenant_of(item.scope)}
        layer = heads[item.id][0]
        while layer in layers and layer not in templates:
            layer = layers[layer][0]
        if template := templates.get(layer):
            template.tenants |= item.tenants
            idle.pop(layer, None)
    for template in idle.values():
        template.tenants = {""}


def limited_bytes(found: list[Item], tenant: str = "") -> int:
    return sum(item.bytes for item in found if tenant in item.tenants)


def limit(store: Store, setting: int | None) -> int:
    """`store_limit` in bytes."""
    return setting or max(_automatic(store), int(store.note(_RAISED) or 0))


def note_limit(store: Store, setting: int | None) -> None:
    """A limit that only a kernelspec raises must hold for the programs that go by `auto`. A note lasts a week."""
    if setting and setting > _automatic(store):
        store.set_note(_RAISED, str(setting))


def _automatic(store: Store) -> int:
    return max(shutil.disk_usage(store.folder).total // _SHARE_OF_THE_DISK, _LEAST_LIMIT)
