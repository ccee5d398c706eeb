"""Mends what `check.py` finds. It removes no snapshot of a user's."""

from __future__ import annotations

from collections.abc import Iterator

from zeish_kernel.base.locks import locked
from zeish_kernel.base.progress import Progress, quiet
from zeish_kernel.images import catalog, linux
from zeish_kernel.store import gc, layer_files, memory_files
from zeish_kernel.store.check import Report, check, damaged_parts
from zeish_kernel.store.rebuild import rebuild, set_aside
from zeish_kernel.store.store import Store


def repair(store: Store, progress: Progress = quiet) -> tuple[list[str], Report]:
    """Returns a sentence for each thing done, and what is still wrong."""
    done: list[str] = []
    with store.needing_room():
        report = check(store, progress)
        if report.database:
            done += _rebuild_database(store)
            report = check(store, progress)
        if report.database:
            return done, report
        with locked(store.folder / "gc.lock"):
            done += _mend(store, report)
        if done:
            gc.collect(store)
    return done, check(store, progress, afresh=False)


def _rebuild_database(store: Store) -> Iterator[str]:
    rebuilt = rebuild(store)
    yield f"Rebuilt the database, with {rebuilt.nodes} snapshots and templates."
    if rebuilt.lost:
        yield f"These names' snapshots couldn't be put together: {', '.join(rebuilt.lost)}."
    unplaced = f" and {rebuilt.unplaced} files that no snapshot was found for" if rebuilt.unplaced else ""
    yield f"{rebuilt.aside} holds what was left of the old database{unplaced}. Delete it when you like."


def _mend(store: Store, report: Report) -> Iterator[str]:
    if report.copies:
        with store.db.transaction() as db:
            store.mirror.mark(
                db, {(copy.partition("/")[0], copy.partition("/")[2]) for copy in report.copies}
            )
        yield f"Wrote {len(report.copies)} files of the database's mirror again."
    for layer in report.memory_files:
        memory_files.cached_path(store, layer).unlink(missing_ok=True)
        yield f"Deleted the cached memory file {layer[:8]}. It is made again when it is needed."
    for layer in sorted(memory_files.layers(store), key=lambda layer: len(store.layers(layer))):
        if any(one.file in report.files for one in store.layers(layer)) and _replace_chain(store, layer):
            yield f"Rebuilt the memory layer {layer[:8]} from its cached file."
    for (id,) in store.db.connection.execute("SELECT node FROM refs WHERE kind = 'template'"):
        if damaged_parts(store, store.node(id), report):
            with store.db.transaction() as db:
                db.execute("DELETE FROM refs WHERE kind = 'template' AND node = ?", (id,))
            yield f"Dropped the damaged template {id[:8]}. The next start builds another."
    if report.images:
        aside = set_aside(store, [catalog.files(store.home)[id] for id in report.images])
        yield f"Moved {len(report.images)} damaged images to {aside}. Build or import them again."
    if report.linux and (fetched := linux.fetched(store.home)):
        yield f"Moved the damaged Linux to {set_aside(store, [fetched.vmlinux.parent])}. The next start fetches it."


def _replace_chain(store: Store, layer: str) -> bool:
    """A layer's id stands for its whole chain's content, so one whole file can take the chain's place."""
    packed = store.scratch()
    if not memory_files.pack(store, layer, packed):
        return False
    return store.replace_file(store.layers(layer)[-1], layer_files.seal(packed), None)
