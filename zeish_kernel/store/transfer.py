"""Moving a snapshot between two stores of one user, without what the receiver already has.

A layer's id stands for the content of its whole chain, however either store has folded it. So the
receiver needs only the layers above the newest id that it knows. Each file travels under its sha256.
Both ends are trusted: this is no way in for an archive from outside.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import zstandard

from zeish_kernel.base.stamps import boot_id
from zeish_kernel.errors import ImageError, SnapshotError
from zeish_kernel.images import catalog
from zeish_kernel.images.records import Image
from zeish_kernel.store import layer_files, names
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.connection import Connection
from zeish_kernel.store.layer import write_at
from zeish_kernel.store.layer_files import Sealed, seal
from zeish_kernel.store.pages import PageWriter
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store

CHUNK = 4 << 20


class Outdated(SnapshotError):
    """A layer that the receiver counted on was collected meanwhile. A new transfer will bring it."""


@dataclass(frozen=True)
class Offer:
    node: Node
    state: bytes
    image: Image
    memory: tuple[str, ...]
    """Layers' ids, oldest first."""
    disk: tuple[str, ...]


@dataclass(frozen=True)
class Piece:
    """The file of a layer or of an image."""

    id: str
    digest: str
    size: int


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has(db: Connection, table: str, id: str | None) -> bool:
    return db.execute(f"SELECT 1 FROM {table} WHERE id = ?", (id,)).fetchone() is not None


def _insert(db: Connection, node: Node) -> None:
    parent = node.parent if _has(db, "nodes", node.parent) else None
    row = node.id, parent, node.created, node.memory, node.disk, node.manifest.dumps()
    db.execute("INSERT OR IGNORE INTO nodes VALUES (?, ?, ?, ?, ?, ?, NULL)", row)


def is_away(node: Node) -> bool:
    """Whether this store has only the node's record, and another its content."""
    return not node.disk


def note_away(store: Store, node: Node, source: Node, refs: Sequence[Ref]) -> Node:
    """Record another store's child of `source`, so that it can be named, listed and removed. It is pinned.

    The record has no disk and no device state, so nothing can load it. It holds on to the memory of
    `source`, which therefore won't have to come back with it.
    """
    with store.needing_room(), store.db.transaction() as db:
        _insert(db, replace(node, parent=source.id, memory=source.memory, disk=""))
        for ref in refs:
            names.add(store, ref, node.id)
        return store.pin(node.id)


def template_of(store: Store, node: Node) -> str | None:
    """The id of the template that a node's memory rests on."""
    query = "SELECT id FROM nodes JOIN refs ON node = id WHERE kind = 'template' AND memory = ?"
    row = store.db.connection.execute(query, (store.layers(node.memory)[0].id,)).fetchone()
    return str(row[0]) if row else None


class _Staging:
    """A folder of files named by their pieces' ids. It goes at `close`, or after this process's death."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._folder = store.scratch()
        with store.needing_room():
            self._folder.mkdir()

    def close(self) -> None:
        self._store.stamps.unlink_all(self._folder)
        shutil.rmtree(self._folder, ignore_errors=True)


class Sender(_Staging):
    """Holds a node's files as they are now, whatever compaction does later."""

    def __init__(self, store: Store, node_id: str) -> None:
        super().__init__(store)
        self._packing = threading.Lock()
        try:
            with store.reading():
                node = store.node(node_id)
                store.verify(node)
                memory, disk = store.whole_chain(node.memory), store.whole_chain(node.disk)
                self._files = {layer.id: layer.file for layer in (*memory, *disk)}
                for id, name in self._files.items():
                    store.stamps.link(store.files / name, self._folder / id)
                state = store.state(node)
            image = catalog.by_id(store.home, node.manifest.platform.image)
            store.stamps.link(image.root, self._folder / image.id)
        except BaseException:
            self.close()
            raise
        self.offer = Offer(node, state, image, tuple(x.id for x in memory), tuple(x.id for x in disk))

    def piece(self, id: str) -> Piece:
        """A layer's digest is computed when it is first asked for, and remembered."""
        path = self._folder / id
        if id == self.offer.image.id:
            return Piece(id, id, path.stat().st_size)
        if layer_files.is_flat(self._files[id]):
            return self._packed(id)
        key = id, self._files[id]
        query = "SELECT digest FROM layers WHERE id = ? AND file = ? AND digest IS NOT NULL"
        row = self._store.db.connection.execute(query, key).fetchone()
        digest = row[0] if row else _sha256(path)
        if not row:
            with self._store.needing_room(), self._store.db.transaction() as db:
                db.execute("UPDATE layers SET digest = ? WHERE id = ? AND file = ?", (digest, *key))
        return Piece(id, digest, path.stat().st_size)

    def _packed(self, id: str) -> Piece:
        """A flat layer travels without its holes."""
        with self._packing:
            if not (path := self._folder / f"{id}.packed").exists():
                with (
                    Chain("memory", [self._folder / id]) as chain,
                    PageWriter(draft := self._store.scratch()) as writer,
                ):
                    chain.merge_into(writer)
                draft.rename(path)
        return Piece(id, _sha256(path), path.stat().st_size)

    def read(self, id: str, offset: int) -> bytes:
        """One chunk, compressed."""
        name = f"{id}.packed" if layer_files.is_flat(self._files.get(id, "")) else id
        with (self._folder / name).open("rb") as file:
            return zstandard.compress(os.pread(file.fileno(), CHUNK, offset), 1)


class Receiver(_Staging):
    """Nothing of the node shows until `commit`."""

    def __init__(self, store: Store, offer: Offer) -> None:
        super().__init__(store)
        self._offer = offer
        self._pieces: dict[str, Piece] = {}

    def lacks(self) -> list[str]:
        """The ids of the pieces to send."""
        offer = self._offer
        image = [] if _has_image(self._store, offer.image.id) else [offer.image.id]
        return [*image, *self._above_known(offer.memory), *self._above_known(offer.disk)]

    def _above_known(self, chain: tuple[str, ...]) -> tuple[str, ...]:
        known = (n + 1 for n, id in enumerate(chain) if _has(self._store.db.connection, "layers", id))
        return chain[max(known, default=0) :]

    def expect(self, piece: Piece) -> bool:
        """Returns whether it must be written: not if a file with its digest is here already."""
        self._pieces[piece.id] = piece
        with self._store.needing_room(), self._store.db.transaction() as db:
            if row := db.execute("SELECT file FROM layers WHERE digest = ?", (piece.digest,)).fetchone():
                os.link(self._store.files / row[0], self._folder / piece.id)
                return False
            (self._folder / piece.id).touch(0o600)
        return True

    def write(self, id: str, offset: int, chunk: bytes) -> None:
        with self._store.needing_room(), (self._folder / id).open("r+b") as file:
            write_at(file.fileno(), zstandard.decompress(chunk), offset)

    def commit(self, refs: Sequence[Ref] = ()) -> Node:
        """Check what came, and publish the node, pinned. One that was noted as away gets its content."""
        store, offer, node, image = self._store, self._offer, self._offer.node, self._offer.image
        for piece in self._pieces.values():
            if _sha256(self._folder / piece.id) != piece.digest:
                raise SnapshotError(
                    f"Snapshot {node.id[:8]} arrived damaged", "check both hosts' disks, and try again"
                )
        sealed = {id: seal(self._folder / id) for id in self._pieces if id != image.id}
        with store.needing_room():
            if image.id in self._pieces:
                facts = {"python": image.python, "workdir": image.workdir, "user": image.user}
                catalog.adopt(store.home, self._folder / image.id, env=image.env, name=None, **facts)
            with store.db.transaction() as db:
                self._add_layers(db, "memory", offer.memory, sealed)
                self._add_layers(db, "disk", offer.disk, sealed)
                _insert(db, node)
                heads = node.memory, node.disk, node.id
                db.execute("UPDATE nodes SET memory = ?, disk = ? WHERE id = ?", heads)
                db.execute("INSERT OR IGNORE INTO states VALUES (?, ?)", (node.id, offer.state))
                for ref in refs:
                    names.add(store, ref, node.id)
                return store.pin(node.id)

    def _add_layers(
        self, db: Connection, kind: str, chain: tuple[str, ...], sealed: dict[str, Sealed]
    ) -> None:
        parents = dict(zip(chain[1:], chain, strict=False))
        for id in self._above_known(chain):
            if id not in self._pieces:
                raise Outdated("A store was tidied while a snapshot was on its way to it", "try again")
            name, size = self._store.admit(sealed[id])
            row = id, kind, parents.get(id), name, size, boot_id(), self._pieces[id].digest
            db.execute("INSERT INTO layers VALUES (?, ?, ?, ?, ?, ?, ?)", row)


def _has_image(store: Store, image_id: str) -> bool:
    try:
        catalog.by_id(store.home, image_id)
    except ImageError:
        return False
    return True
