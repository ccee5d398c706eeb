"""Reads everything that a home stores, and says what is wrong with it. It changes no snapshot."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from zeish_kernel.base.locks import locked
from zeish_kernel.base.progress import Progress, quiet
from zeish_kernel.errors import StoreDamaged
from zeish_kernel.images import catalog, linux
from zeish_kernel.store import layer_files, memory_files, mirror, names, scopes
from zeish_kernel.store.connection import damaged
from zeish_kernel.store.records import Node
from zeish_kernel.store.schema import MIRRORED
from zeish_kernel.store.store import Store


@dataclass
class Affected:
    """A snapshot that can't be restored."""

    id: str
    notebook: str
    names: list[str]
    parts: list[str]
    """Of `memory`, `disk`, `results` and `image`."""


@dataclass
class Report:
    database: str = ""
    """What is wrong with it. If anything is, the rest hasn't been looked at."""
    copies: list[str] = field(default_factory=list)
    """Damaged files of the mirror."""
    files: list[str] = field(default_factory=list)
    """Layers and attachments that are damaged or missing."""
    memory_files: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    """Ids."""
    linux: list[str] = field(default_factory=list)
    """Damaged files of the Linux that new machines boot."""
    snapshots: list[Affected] = field(default_factory=list)
    checked: int = 0
    """How many files were read."""

    @property
    def clean(self) -> bool:
        files = self.copies, self.files, self.memory_files, self.images, self.linux
        return not (self.database or self.snapshots or any(files))


def check(store: Store, progress: Progress = quiet, *, afresh: bool = True) -> Report:
    """Safe beside running kernels. Without `afresh`, a file is read only if it may have changed."""
    report = Report()
    with locked(store.folder / "gc.lock"):
        progress("Checking the database")
        try:
            nodes = _check_database(store, report)
        except StoreDamaged as error:
            return Report(database=error.cause)
        _check_files(store, report, progress, afresh)
        _check_memory_files(store, nodes, report, progress, afresh)
        for id, path in catalog.files(store.home).items():
            progress(f"Checking image {id[:12]}")
            if afresh:
                store.stamps.drop(path)
            report.checked += 1
            if not catalog.is_intact(store.home, id):
                report.images.append(id)
        if fetched := linux.fetched(store.home):
            report.linux = [str(path) for path in linux.damaged_files(fetched)]
        for scope in scopes.listing(store):
            for entry in names.entries(store, scope.id):
                if parts := damaged_parts(store, entry.node, report):
                    report.snapshots.append(Affected(entry.node.id, scope.label, entry.names, parts))
    return report


def damaged_parts(store: Store, node: Node, report: Report) -> list[str]:
    query = "SELECT attachment FROM nodes WHERE id = ?"
    files = {
        "memory": [layer.file for layer in store.layers(node.memory)],
        "disk": [layer.file for layer in store.layers(node.disk)],
        "results": [name for (name,) in store.db.connection.execute(query, (node.id,))],
    }
    parts = [part for part, used in files.items() if set(used) & set(report.files)]
    image = node.manifest.platform.image
    return parts + ["image"] * (image in report.images or image not in catalog.files(store.home))


def _check_database(store: Store, report: Report) -> list[Node]:
    db = store.db.connection
    if (verdict := db.execute("PRAGMA integrity_check(1)")[0][0]) != "ok":
        raise damaged(store.db.path, " ".join(verdict.split()))
    store.mirror.audit()
    for table in MIRRORED:
        for key in sorted(store.mirror.keys(table)):
            store.mirror.confirm(table, key)
        with store.mirror.locked():
            unreadable = [key for key in store.mirror.keys(table) if not store.mirror.read(table, key)]
        report.copies += [f"{table}/{key}" for key in unreadable]
    nodes = [store.node(id) for id in mirror.select(db, "nodes")]
    for node in nodes:
        if node.memory and node.disk:
            store.state(node)
    return nodes


def _check_files(store: Store, report: Report, progress: Progress, afresh: bool) -> None:
    query = "SELECT file FROM layers UNION SELECT attachment FROM nodes WHERE attachment IS NOT NULL"
    files = [name for (name,) in store.db.connection.execute(query)]
    for number, name in enumerate(files, 1):
        progress(f"Checking file {number} of {len(files)}")
        path = store.files / name
        if afresh:
            store.stamps.drop(path)
        report.checked += 1
        if not layer_files.is_whole(store.stamps, path):
            report.files.append(name)


def _check_memory_files(
    store: Store, nodes: list[Node], report: Report, progress: Progress, afresh: bool
) -> None:
    sizes = {node.memory: node.manifest.platform.hardware.memory for node in nodes}
    for layer in sorted(memory_files.layers(store)):
        chain = store.layers(layer)
        if not chain or any(one.file in report.files for one in chain):
            continue  # there is nothing to compare it with, and a repair may need its stamp
        progress(f"Checking the memory file {layer[:8]}")
        path = memory_files.cached_path(store, layer)
        if afresh:
            store.stamps.drop(path)
        with contextlib.suppress(FileNotFoundError):  # a kernel has taken it meanwhile
            size = sizes.get(layer) or path.stat().st_size
            report.checked += 1
            if not memory_files.is_whole(store, layer, size, path) and path.exists():
                report.memory_files.append(layer)
