"""Export and import.

The records are: the header; the device state; a kept clone's results; the image in chunks; then the memory's
and the disk's extents, each a block number and raw bytes. An empty record ends each of the last three.
Nothing in an archive names a host file, and the importer writes the layer files' headers itself.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np

from zeish_kernel.archive import header, stream
from zeish_kernel.archive.header import Header, ImageSettings
from zeish_kernel.archive.leaks import Search
from zeish_kernel.archive.stream import CHUNK, BadArchive
from zeish_kernel.base.locks import locked
from zeish_kernel.base.progress import Progress, quiet
from zeish_kernel.errors import ImageError
from zeish_kernel.images import catalog
from zeish_kernel.store import names
from zeish_kernel.store.layer import Writer
from zeish_kernel.store.pages import PageWriter
from zeish_kernel.store.qcow2 import Qcow2Writer
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store

_MAX_STATE = 16 << 20
_MAX_ATTACHMENT = 2 << 30


def export(
    store: Store,
    node: Node,
    name: str,
    path: Path,
    *,
    image: bool = True,
    progress: Progress = quiet,
    search: Search | None = None,
) -> None:
    """Write a pinned node to `path`, which is private, and appears only once it is whole and `search` has passed it."""
    store.verify(node)
    source = (catalog.verified if image else catalog.by_id)(store.home, node.manifest.platform.image)
    settings = ImageSettings(source.python, source.env, source.workdir, source.user)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            writer = stream.Writer(file)

            def searched(data: bytes) -> bytes:
                if search:
                    search.add(data)
                return data

            writer.record(searched(Header(name, node.manifest, settings).dumps()))
            writer.record(store.state(node) if node.memory else b"")
            writer.record(searched(store.attachment(node) or b""))
            progress("Writing the image")
            with source.root.open("rb") as root:
                while image and (chunk := root.read(CHUNK)):
                    writer.record(chunk)
            writer.record(b"")
            progress("Writing the memory and the disk")
            for opened in (store.chain("memory", node.memory), store.chain("disk", node.disk)):
                with opened as chain:
                    for run in chain.runs():
                        if run.offset:
                            writer.record(run.block.to_bytes(8, "little") + searched(chain.read(run)))
                writer.record(b"")
            if search:
                search.conclude()
            writer.finish()
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def import_(
    store: Store, path: Path, scope: str, name: str | None = None, progress: Progress = quiet
) -> tuple[str, Node]:
    """Add an archive's snapshot to a scope, with a new id. Nothing is kept until the checksum has held."""
    root, memory, disk = store.scratch(), store.scratch(), store.scratch()
    try:
        with path.open("rb") as file, store.needing_room():
            reader = stream.Reader(file)
            head = Header.loads(reader.record(header.LIMIT))
            name, platform = names.check(name or head.name), head.manifest.platform
            state, attachment = reader.record(_MAX_STATE), reader.record(_MAX_ATTACHMENT)
            progress("Reading the image")
            brought = _read_image(reader, root, platform.image)
            progress("Reading the memory and the disk")
            with PageWriter(memory) as pages:
                _read_extents(reader, pages, platform.hardware.memory)
            with Qcow2Writer(disk, platform.hardware.disk) as clusters:
                _read_extents(reader, clusters, platform.hardware.disk)
            reader.finish()
        # Until the node is there, a collection would take the image for unused.
        with locked(store.folder / "gc.lock"):
            if brought:
                catalog.adopt(store.home, root, **asdict(head.image))
            _require_image(store, platform.image)
            files = {"memory": memory if state else None, "disk": disk}
            node = store.publish(head.manifest, parent=None, state=state or None, **files)  # type: ignore[arg-type]
        try:
            if attachment:
                store.attach([node], attachment)
            store.sync()
            names.add(store, Ref(scope, "name", name), node.id)
            store.sync()
        finally:
            store.unpin(node)
        return name, node
    finally:
        for scratch in (root, memory, disk):
            with contextlib.suppress(FileNotFoundError):
                scratch.unlink()


def _require_image(store: Store, image: str) -> None:
    try:
        catalog.by_id(store.home, image)
    except ImageError:
        raise BadArchive(f"it was exported --without-image, and image {image[:12]} isn't here") from None


def _read_image(reader: stream.Reader, root: Path, image: str) -> bool:
    digest = hashlib.sha256()
    with root.open("wb") as file:
        while chunk := reader.record(CHUNK):
            digest.update(chunk)
            file.write(chunk)
        if file.tell() and digest.hexdigest() != image:
            raise BadArchive("its image isn't the one that it names")
        return file.tell() > 0


def _read_extents(reader: stream.Reader, writer: Writer, size: int) -> None:
    seen = np.zeros(size // writer.block_size, bool)
    while record := reader.record(8 + CHUNK):
        block, data = int.from_bytes(record[:8], "little"), memoryview(record)[8:]
        count, odd = divmod(len(data), writer.block_size)
        if odd or not count or block + count > len(seen) or seen[block : block + count].any():
            raise BadArchive("an extent lies outside the machine or over another")
        seen[block : block + count] = True
        writer.add(block, data)
    writer.finish()
