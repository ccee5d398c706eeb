"""Keeps the disk of a machine that has stopped, as a node that can be booted."""

from __future__ import annotations

import contextlib
from pathlib import Path

from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.machine import choice, folders
from zeish_kernel.store import layer_files
from zeish_kernel.store.records import Manifest, Moment, Node, Ref
from zeish_kernel.store.store import Store


def salvage(store: Store, folder: Path, record: folders.Record, ref: Ref) -> None:
    """A failure leaves the folder as it was, for another try."""
    with contextlib.ExitStack() as stack, store.needing_room():
        origin: Node | None = None
        try:
            origin = stack.enter_context(store.pinned(record.origin))
        except SnapshotNotFound:  # its pin died with the machine's process
            if not record.manifest:
                raise
        if origin and not record.manifest:
            manifest = Manifest(origin.manifest.platform, Moment("disk"))
        else:
            manifest = Manifest.loads(record.manifest)
        work, size, disk = folder / folders.WORK, manifest.platform.hardware.disk, store.scratch()
        stack.callback(disk.unlink, missing_ok=True)
        choice.driver_class(record.vmm).salvage(work, record.disk_layers, size, disk)
        if not origin:
            stack.callback((whole := store.scratch()).unlink, missing_ok=True)
            _merge(store, [work / layer for layer in record.disk_layers], disk, size, whole)
            disk = whole
        store.unpin(store.publish(manifest, parent=origin, memory=None, disk=disk, state=None, refs=[ref]))


def _merge(store: Store, layers: list[Path], top: Path, size: int, target: Path) -> None:
    from zeish_kernel.store.chain import Chain
    from zeish_kernel.store.qcow2 import Qcow2Writer

    for layer in filter(layer_files.named_checksum, layers):  # a link made before 0.2.0 may name none
        layer_files.verify(store.stamps, layer)
    with Chain("disk", [*layers, top]) as chain, Qcow2Writer(target, size) as writer:
        chain.merge_into(writer)
