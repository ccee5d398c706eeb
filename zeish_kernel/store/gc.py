"""Collection: ageing out references, deleting what nothing keeps, and folding layers together.

Each step is one transaction, and files go only after the commit that stopped naming them is on disk. So a
kill at any point leaves at worst a file that the next collection deletes. Nothing goes on the database's word
alone: its mirror must agree.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np

from zeish_kernel.base.files import fsync, matching
from zeish_kernel.base.locks import abandoned, is_held, locked
from zeish_kernel.errors import SnapshotDamaged
from zeish_kernel.store import layer_files, memory_files, mirror, names
from zeish_kernel.store.pages import PageWriter
from zeish_kernel.store.qcow2 import Qcow2Writer, virtual_size
from zeish_kernel.store.store import RESERVE, Layer, Store

_DAY = 24 * 3600
LIFETIMES = {
    "auto": 7 * _DAY,
    "kept": 7 * _DAY,
    "restart": 7 * _DAY,
    "ended": 30 * _DAY,
    "template": 30 * _DAY,
}
"""How long a reference lasts after its last use. Names and held snapshots last until they are removed."""
MAX_KEPT = 256
_SMALL = 8 << 20
_UNUSED = "node NOT IN (SELECT node FROM pins)"


@dataclass(frozen=True)
class Budget:
    """What one scope's automatic snapshots may take."""

    count: int
    bytes: int


def evict(
    store: Store,
    scope: str,
    budget: Budget,
    *,
    spared: Container[str] = (),
    replaced: Iterable[str] = (),
    as_of: float = math.inf,
) -> None:
    """Drop the `replaced` automatic snapshots of a scope, and then thin the rest out until they fit.

    The newest two stay, for one `%undo`. So do the `spared`, and those in use, even beyond the budget.
    One taken since `as_of` doesn't count yet, as it may replace or free another.
    """
    query = "DELETE FROM refs WHERE scope = ? AND kind = 'auto' AND node = ?"
    with store.db.transaction() as db:
        db.executemany(query, [(scope, node) for node in replaced])
        automatic = [e for e in names.entries(store, scope) if e.automatic and e.node.created < as_of]
        _drop_dead_pins(store)
        while entry := _next_to_go(automatic, budget, spared):
            automatic.remove(entry)
            db.execute(f"{query} AND {_UNUSED}", (scope, entry.node.id))
        oldest = (
            "SELECT serial FROM refs WHERE scope = ? AND kind = 'kept' ORDER BY serial DESC LIMIT -1 OFFSET ?"
        )
        db.execute(f"DELETE FROM refs WHERE serial IN ({oldest}) AND {_UNUSED}", (scope, MAX_KEPT))


def _next_to_go(automatic: list[names.Entry], budget: Budget, spared: Container[str]) -> names.Entry | None:
    if not (free := [at for at, entry in enumerate(automatic[:-2]) if entry.node.id not in spared]):
        return None
    # The oldest is the base of the rest: dropping it frees next to nothing, and makes the next the base.
    if sum(entry.bytes for at, entry in enumerate(automatic) if at not in (0, free[0])) > budget.bytes:
        return automatic[free[0]]
    if len(automatic) <= budget.count:
        return None

    def gap(at: int) -> float:
        """That its going would leave, for its age."""
        earlier, later = automatic[max(at - 1, 0)].node.created, automatic[at + 1].node.created
        return (later - earlier) / max(automatic[-1].node.created - earlier, 1e-6) if at else 1

    return automatic[min([at for at in free if at < len(automatic) - budget.count // 2] or free, key=gap)]


def collect(store: Store, *, thorough: bool = False) -> None:
    """Safe beside running kernels. `thorough` rewrites layers for any gain, and empties the caches."""
    store.sync()
    if not thorough and is_held(store.folder / "gc.lock"):
        return
    with locked(store.folder / "gc.lock"), store.needing_room():
        store.mirror.audit()
        for folder in abandoned(store.owners):
            shutil.rmtree(folder, ignore_errors=True)
        _forget(store)
        _delete_files(store, wait=thorough)
        memory_files.trim(store, 0 if thorough else memory_files.MAX_IDLE)
        for run in _foldable(store):
            with contextlib.suppress(SnapshotDamaged):  # a merge would give it a checksum that holds
                _fold(store, run, thorough)
        _delete_files(store, wait=thorough)
        stamped = ("store/layers/*", "store/flats/*/*", "images/files/*", "machines/*/*/shared/*")
        store.stamps.prune(file for pattern in stamped for file in matching(store.home.path, pattern))
    _hold_reserve(store)


def images_in_use(store: Store) -> set[str]:
    """This decides what is deleted, so each manifest is compared with its copy."""
    nodes = [node for (node,) in store.db.connection.execute("SELECT id FROM nodes")]
    for node in nodes:
        store.mirror.confirm("nodes", node)
    return {store.node(node).manifest.platform.image for node in nodes}


def _drop_dead_pins(store: Store) -> None:
    with store.db.transaction() as db:
        for (owner,) in db.execute("SELECT DISTINCT owner FROM pins"):
            if not is_held(store.owners / owner):
                db.execute("DELETE FROM pins WHERE owner = ?", (owner,))


def _confirm_what_goes(store: Store, now: float) -> None:
    """A changed value must neither age a reference out, nor be copied over its row's good copy."""
    db = store.db.connection
    for kind, lifetime in LIFETIMES.items():
        query = "SELECT serial || '-' || node FROM refs WHERE kind = ? AND used < ?"
        for (key,) in db.execute(query, (kind, now - lifetime)):
            store.mirror.confirm("refs", key)
    for (node,) in db.execute(
        "SELECT id FROM nodes WHERE parent NOT IN (SELECT node FROM refs WHERE kind != 'auto')"
    ):
        store.mirror.confirm("nodes", node)


def _forget(store: Store) -> None:
    _confirm_what_goes(store, now := time.time())
    with store.db.transaction(durable=True) as db:
        _drop_dead_pins(store)
        for kind, lifetime in LIFETIMES.items():
            db.execute(f"DELETE FROM refs WHERE kind = ? AND used < ? AND {_UNUSED}", (kind, now - lifetime))
        # An ending's note outlasts its snapshot, so that the next kernel can say what has become of that.
        query = "DELETE FROM notes WHERE used < CASE WHEN key GLOB 'ended *' THEN ? ELSE ? END"
        query += " AND key NOT GLOB 'branch *'"
        db.execute(query, (now - 6 * LIFETIMES["ended"], now - LIFETIMES["restart"]))
        loose = "SELECT id FROM nodes WHERE id NOT IN (SELECT node FROM refs UNION SELECT node FROM pins)"
        for (node,) in db.execute(loose).fetchall():
            db.execute(
                "UPDATE nodes SET parent = (SELECT parent FROM nodes WHERE id = :n) WHERE parent = :n",
                {"n": node},
            )
            db.execute("DELETE FROM nodes WHERE id = ?", (node,))
        db.execute("""
            WITH RECURSIVE live(id) AS (
                SELECT disk FROM nodes UNION SELECT memory FROM nodes WHERE memory IS NOT NULL
                UNION SELECT parent FROM layers JOIN live USING (id) WHERE parent IS NOT NULL)
            DELETE FROM layers WHERE id NOT IN live""")


def unnamed_files(store: Store) -> set[str]:
    with store.db.transaction() as db:
        named = {name for (name,) in db.execute("SELECT file FROM layers UNION SELECT attachment FROM nodes")}
        return set(os.listdir(store.files)) - named


def _delete_files(store: Store, *, wait: bool) -> None:
    """Unless it may `wait`, files that someone may be reading are left for the next collection."""
    unnamed = unnamed_files(store)
    store.sync()
    if not unnamed or not layer_files.readers_gone(store.files, wait=wait):
        return
    with store.mirror.locked():
        behind = mirror.behind(store.db.connection)
        for table in ("layers", "nodes"):
            for key, row in store.mirror.rows(table):
                if (table, key) not in behind:
                    unnamed.difference_update(row)
    for name in unnamed:
        with contextlib.suppress(FileNotFoundError), store.stamps.renewing(store.files / name):
            (store.files / name).unlink()  # a running machine may have a link to it


def _foldable(store: Store) -> list[list[Layer]]:
    """Each stretch of layers, oldest first, of which only the last is a node's or has several children."""
    with store.db.transaction() as db:
        layers = {
            row[0]: Layer(*row) for row in db.execute("SELECT id, kind, parent, file, bytes FROM layers")
        }
        heads = {layer for row in db.execute("SELECT memory, disk FROM nodes") for layer in row}
    # A flat file whose layer was folded away could no longer be patched, and the next would be a whole copy.
    heads |= memory_files.layers(store)
    children = Counter(layer.parent for layer in layers.values())
    inner = {layer for layer in layers if layer not in heads and children[layer] == 1}
    runs = []
    for layer in layers.values():
        if layer.id not in inner and layer.parent in inner:
            run = [layer]
            while run[0].parent in inner:
                run.insert(0, layers[str(run[0].parent)])
            runs.append(run)
    return runs


def _worth_folding(store: Store, run: list[Layer], thorough: bool) -> list[Layer]:
    """The newest layers of `run` whose merging frees enough to pay for the rewriting."""
    with store.opened(run[0].kind, run) as chain:
        first, covered = len(run) - 1, chain.indexes[-1].blocks
        for place in reversed(range(len(run) - 1)):
            blocks = chain.indexes[place].blocks
            hidden = np.isin(blocks, covered).sum() / max(1, len(blocks))
            above = sum(layer.bytes for layer in run[place + 1 :])
            cheap = first == place + 1 and run[place].bytes <= max(_SMALL, 2 * above)
            if cheap or hidden > (0 if thorough else 0.25):
                first = place
            covered = np.union1d(covered, blocks)
    return run[first:]


def _fold(store: Store, run: list[Layer], thorough: bool) -> None:
    run = _worth_folding(store, run, thorough)
    if len(run) < 2:
        return
    paths, merged = store.paths(run), store.scratch()
    try:
        writer = (
            PageWriter(merged) if run[0].kind == "memory" else Qcow2Writer(merged, virtual_size(paths[0]))
        )
        with writer, store.opened(run[0].kind, run) as chain:
            chain.merge_into(writer)
        fsync(merged)
        sealed = layer_files.seal(merged)
        with store.db.transaction(durable=True) as db:
            if not any(now[-len(run) :] == run for now in _foldable(store)):
                return
            name, size = store.admit(sealed)
            fsync(store.files)
            db.execute(
                "UPDATE layers SET parent = ?, file = ?, bytes = ?, boot = NULL, digest = NULL WHERE id = ?",
                (run[0].parent, name, size, run[-1].id),
            )
            db.executemany("DELETE FROM layers WHERE id = ?", [(layer.id,) for layer in run[:-1]])
    finally:
        merged.unlink(missing_ok=True)


def _hold_reserve(store: Store) -> None:
    """The file has its name only once it has its space: a disk that fills meanwhile must not leave an empty one."""
    reserve, draft = store.folder / "reserve", store.scratch()
    if reserve.exists() or shutil.disk_usage(store.folder).free <= 2 * RESERVE:
        return
    with contextlib.suppress(OSError), open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)) as file:
        os.posix_fallocate(file.fileno(), 0, RESERVE)
        draft.rename(reserve)
    draft.unlink(missing_ok=True)
