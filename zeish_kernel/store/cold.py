"""Compresses the memory that no snapshot has needed for a day. Its next load makes a memory file first."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from zeish_kernel.base.locks import is_held, locked
from zeish_kernel.errors import SnapshotDamaged, StoreFull
from zeish_kernel.store import compressed, layer_files, memory_files, pages
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.store import Layer, Store

SECONDS = 24 * 3600
_LEAST_BYTES = 1 << 20
_COLD = """
    WITH RECURSIVE warm(id) AS (
        SELECT memory FROM nodes WHERE memory IS NOT NULL AND (
            created > :since OR id IN (SELECT node FROM pins UNION SELECT node FROM refs WHERE kind = 'template')
            OR 'used ' || id IN (SELECT key FROM notes WHERE used > :since))
        UNION SELECT parent FROM layers JOIN warm USING (id) WHERE parent IS NOT NULL)
    SELECT id, kind, parent, file, bytes FROM layers
    WHERE kind = 'memory' AND bytes >= :least AND id NOT IN warm ORDER BY bytes DESC"""


class _Stopped(Exception):
    pass


def compress(store: Store, stop: threading.Event | None = None) -> bool:
    """Safe beside running kernels. Returns whether there is anything to collect. `stop` ends it within a frame."""
    if stop and is_held(store.folder / "cold.lock"):
        return False
    done = False
    with locked(store.folder / "cold.lock"), contextlib.suppress(_Stopped):
        for row in store.db.connection.execute(
            _COLD, {"since": time.time() - SECONDS, "least": _LEAST_BYTES}
        ):
            memory_files.delete_if_idle(memory_files.cached_path(store, row[0]))
            with (
                contextlib.suppress(SnapshotDamaged, StoreFull, FileNotFoundError),
                store.reading(),
                store.needing_room(),
            ):
                done |= compress_layer(store, Layer(*row), stop or threading.Event())
    return done


def compress_layer(store: Store, layer: Layer, stop: threading.Event) -> bool:
    if (
        layer not in store.layers(layer.id)
        or pages.is_compressed(store.files / layer.file)
        or not store.has_room(layer.bytes)
    ):
        return False
    draft = store.scratch()
    try:
        with store.opened("memory", [layer]) as chain:
            compressed.write(draft, chain.indexes[0], _frames(chain, stop))
        return store.replace_file(layer, layer_files.seal(draft), layer.parent)
    finally:
        draft.unlink(missing_ok=True)


def _frames(chain: Chain, stop: threading.Event) -> Iterator[bytes]:
    held = bytearray()
    for run in chain.runs():
        if run.offset:
            held += chain.read(run)
        while len(held) >= compressed.FRAME:
            if stop.is_set():
                raise _Stopped
            yield bytes(held[: compressed.FRAME])
            del held[: compressed.FRAME]
    if held:
        yield bytes(held)
