"""Nodes and layers: publishing them, pinning them and opening them."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeVar

from zeish_kernel.base.files import fsync
from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import OwnedFolder, holders, is_held, locked
from zeish_kernel.base.stamps import Stamps, boot_id
from zeish_kernel.errors import HostError, SnapshotError, SnapshotNotFound, StoreFull
from zeish_kernel.store import layer_files, pin_files, references
from zeish_kernel.store.connection import Connection, damaged
from zeish_kernel.store.database import Database
from zeish_kernel.store.layer_files import Sealed, seal
from zeish_kernel.store.mirror import Mirror
from zeish_kernel.store.records import Manifest, Node, Ref
from zeish_kernel.store.schema import FORMAT

if TYPE_CHECKING:
    from zeish_kernel.store.chain import Chain, Kind

MAX_DISK_DEPTH = 8
"""A VMM opens each layer of a disk at its start, and walks them at each read."""
RESERVE = 64 << 20
"""Space held back, and given up when the disk fills, so that machines can go on and restore."""

_OURS = f"-{FORMAT}"
"""Ends the name of an owner that uses this format."""
_WITHOUT_CHECKSUM = """SELECT file, kind FROM layers WHERE file NOT LIKE '%.%'
    UNION SELECT attachment, NULL FROM nodes WHERE attachment NOT LIKE '%.%'"""

_THREADS = ThreadPoolExecutor(256, "zeish-store")
"""They start as they are needed. With few, some sessions' long work would hold up the others' short."""
"""Apart from asyncio's own, which waits for the lock would use up."""

P = ParamSpec("P")
T = TypeVar("T")
Pinned = TypeVar("Pinned", Node, Node | None)


class Layer(NamedTuple):
    id: str
    kind: Kind
    parent: str | None
    file: str
    bytes: int


def new_id() -> str:
    return os.urandom(16).hex()


class Store:
    """One process's handle on the store. Any thread may use it, but an event loop only through its coroutines.

    Its pins and unfinished files last until `close` or the process's death.
    """

    def __init__(self, home: Home, *, lazy: bool = False) -> None:
        """With `lazy`, the database isn't touched until its first use, so an event loop may make the store."""
        self.home = home
        self.folder = home.folder("store")
        self.files = home.folder("store", "layers")
        self.owners = home.folder("store", "owners")
        self.stamps = Stamps(home)
        self._refuse_other_versions()
        self.db = Database(
            self.folder / "store.db",
            self._opened,
            lambda: bool(os.listdir(self.files)),
            self._refuse_other_versions,
        )
        self.mirror = Mirror(self.db)
        with self.needing_room():
            if not lazy:
                self.db.open()
            self._own = OwnedFolder(self.owners, _OURS)
        self.owner = self._own.path.name

    def _refuse_other_versions(self) -> None:
        """Every version holds a folder in `owners` for as long as it has the store open."""
        others = [one for one in self.owners.glob("[!.]*") if not one.name.endswith(_OURS) and is_held(one)]
        if others:
            pids = ", ".join(holders(others)) or "unknown"
            raise HostError(
                f"Another version of zeish-kernel is using {self.home.path} (process {pids})",
                "pause the sandboxes that you want to keep, and shut down that version's kernels, servers and "
                "programs, and any Jupyter that ran them",
            )

    def close(self) -> None:
        self._own.remove()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def call(self, work: Callable[P, T], /, *args: P.args, **options: P.kwargs) -> T:
        """Do store work on a thread, where a wait for the lock holds up no cell. A cancel lets it finish there."""
        return await asyncio.shield(asyncio.wrap_future(_THREADS.submit(work, *args, **options)))

    async def acquire(self, pin: Callable[P, Pinned], /, *args: P.args, **options: P.kwargs) -> Pinned:
        """Like `call`, for work that returns a pinned node. After a cancel that pin is given up."""
        pinning = _THREADS.submit(pin, *args, **options)

        def give_up(done: Future[Pinned]) -> None:
            if not done.exception() and (node := done.result()):
                _THREADS.submit(self.unpin, node)

        try:
            return await asyncio.shield(asyncio.wrap_future(pinning))
        except asyncio.CancelledError:
            pinning.add_done_callback(give_up)
            raise

    @asynccontextmanager
    async def releasing(self, node: Node) -> AsyncIterator[Node]:
        """Unpin a node when the block ends."""
        try:
            yield node
        finally:
            await self.call(self.unpin, node)

    @contextmanager
    def pinned(self, node_id: str) -> Iterator[Node]:
        node = self.pin(node_id)
        try:
            yield node
        finally:
            self.unpin(node)

    def scratch(self) -> Path:
        """A free name for a file that may be published."""
        return self._own.path / new_id()

    @contextmanager
    def needing_room(self) -> Iterator[None]:
        """Turn a full disk into `StoreFull`."""
        if not self.has_room():
            self.release_reserve()
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.release_reserve()
            raise StoreFull(
                f"The disk that holds {self.home.path} is full",
                "free some space, for example with `%snapshots rm NAME` and `zeish gc`",
            ) from error

    def require_room(self) -> None:
        """Refuse a snapshot on a disk that is nearly full. What is left is for restoring."""
        with self.needing_room():
            if not self.has_room():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def has_room(self, size: int = 0) -> bool:
        """Whether the disk wouldn't be nearly full with `size` more bytes on it."""
        disk = os.statvfs(self.folder)
        return disk.f_bavail * disk.f_frsize - size >= RESERVE // 4

    def release_reserve(self) -> None:
        (self.folder / "reserve").unlink(missing_ok=True)

    def node(self, node_id: str) -> Node:
        columns = "id, parent, created, memory, disk, manifest"
        row = self.db.connection.execute(f"SELECT {columns} FROM nodes WHERE id = ?", (node_id,)).fetchone()
        if not row:
            raise SnapshotNotFound(f"No snapshot has the id {node_id[:40]!r}", "`zeish snapshots` lists them")
        try:
            return Node(row[0], row[1], row[2], row[3], row[4], Manifest.loads(row[5]))
        except (ValueError, LookupError, TypeError) as error:
            raise damaged(self.db.path, f"the manifest of {node_id[:8]} can't be read") from error

    def state(self, node: Node) -> bytes:
        """The saved devices of a pinned node."""
        self.mirror.confirm("states", node.id)
        if not (rows := self.db.connection.execute("SELECT state FROM states WHERE node = ?", (node.id,))):
            raise damaged(self.db.path, f"the devices of {node.id[:8]} are missing")
        return bytes(rows[0][0])

    def pin(self, node_id: str) -> Node:
        """Keep a node, whatever becomes of its names, until as many calls of `unpin`."""
        with self.needing_room(), self.db.transaction() as db:
            node = self.node(node_id)
            self._add_pin(db, node)
        return node

    def _add_pin(self, db: Connection, node: Node) -> None:
        pin_files.add(self._own.path, node.id)
        db.execute("INSERT INTO pins VALUES (?, ?)", (self.owner, node.id))
        db.execute("REPLACE INTO notes VALUES (?, '', ?)", (f"used {node.id}", time.time()))  # for `cold.py`

    def unpin(self, node: Node) -> None:
        one = "SELECT rowid FROM pins WHERE owner = ? AND node = ? LIMIT 1"
        # After a failure the pin stays until this process ends, which does no harm.
        with contextlib.suppress(SnapshotError, OSError), self.needing_room(), self.db.transaction() as db:
            db.execute(f"DELETE FROM pins WHERE rowid = ({one})", (self.owner, node.id))
        with contextlib.suppress(OSError):
            pin_files.remove(self._own.path, node.id)

    def layers(self, head: str | None) -> list[Layer]:
        """The chain that ends at `head`, oldest first."""
        query = """
            WITH RECURSIVE chain(id, depth) AS (
                SELECT ?, 0 UNION ALL SELECT parent, depth + 1 FROM layers JOIN chain USING (id))
            SELECT id, kind, parent, file, bytes FROM chain JOIN layers USING (id) ORDER BY depth DESC"""
        return [Layer(*row) for row in self.db.connection.execute(query, (head,))]

    def reading(self) -> AbstractContextManager[None]:
        """Keep every file that is looked up inside the block, whatever compaction does meanwhile."""
        return layer_files.reading(self.files)

    def paths(self, layers: Sequence[Layer]) -> list[Path]:
        """These layers' files, verified. Call it while `reading`, and not in a transaction."""
        paths = [self.files / layer.file for layer in layers]
        for path in paths:
            layer_files.verify(self.stamps, path)
        return paths

    def whole_chain(self, head: str | None) -> list[Layer]:
        """Like `layers`, for a pinned node's head."""
        layers = self.layers(head)
        if head and (not layers or layers[0].parent):
            raise damaged(self.db.path, "a snapshot's layer is missing from it")
        return layers

    def verify(self, node: Node, *, memory: bool = True) -> None:
        """Raise unless a pinned node is as it was saved. Only files that may have changed are read."""
        self.mirror.confirm("nodes", node.id)
        with self.reading():
            self.paths(self.whole_chain(node.memory if memory else None) + self.whole_chain(node.disk))

    @contextmanager
    def chain(self, kind: Kind, head: str | None) -> Iterator[Chain]:
        """The verified content under a pinned node's head."""
        with self.reading(), self.opened(kind, self.whole_chain(head)) as chain:
            yield chain

    @contextmanager
    def opened(self, kind: Kind, layers: Sequence[Layer], *above: Path) -> Iterator[Chain]:
        """These layers as one. The block's end raises if one was damaged meanwhile, so keep nothing before it."""
        from zeish_kernel.store.chain import Chain

        with Chain(kind, [*self.paths(layers), *above]) as chain:
            yield chain
        self.paths(layers)

    def link_disk(self, head: str, folder: Path) -> list[str]:
        """Hard-link a disk's layers into `folder`, where no compaction can take them. Returns their names."""
        with self.reading():
            names = [layer.file for layer in self.whole_chain(head)]
            for name in names:
                self.stamps.link(self.files / name, folder / name)
        return names

    def publish(
        self,
        manifest: Manifest,
        *,
        parent: Node | None,
        memory: Path | None,
        disk: Path | None,
        state: bytes | None,
        refs: Sequence[Ref] = (),
        node_id: str | None = None,
        memory_checksum: str = "",
    ) -> Node:
        """Make a pinned node from `scratch` files that hold what changed since the pinned `parent`.

        The files are consumed. On failure, or a kill at any point, nothing of the node shows.
        """
        try:
            with self.needing_room():
                if memory:
                    self.require_room()
                disk_head = parent.disk if parent else None
                if disk:
                    disk, disk_head = self._shorten(disk, disk_head, manifest.platform.hardware.disk)
                new_disk = disk and seal(disk)
                new_memory = memory and (Sealed(memory, memory_checksum) if memory_checksum else seal(memory))
                with self.db.transaction() as db:
                    if new_disk:
                        if parent and not self.layers(disk_head):
                            # Compaction took that layer. The merged one is as right on the whole chain.
                            disk_head = parent.disk
                        disk_head = self._add_layer(db, "disk", disk_head, new_disk)
                    assert disk_head
                    base = parent.memory if parent else None
                    memory_head = self._add_layer(db, "memory", base, new_memory) if new_memory else None
                    node = Node(
                        node_id or new_id(),
                        parent.id if parent else None,
                        time.time(),
                        memory_head,
                        disk_head,
                        manifest,
                    )
                    row = (node.id, node.parent, node.created, node.memory, node.disk, manifest.dumps())
                    db.execute("INSERT INTO nodes VALUES (?, ?, ?, ?, ?, ?, NULL)", row)
                    if state is not None:
                        db.execute("INSERT INTO states VALUES (?, ?)", (node.id, state))
                    self._add_pin(db, node)
                    for ref in refs:
                        references.point(db, ref, node.id, self._own.path)
                return node
        finally:
            for path in (memory, disk):
                if path:
                    path.unlink(missing_ok=True)

    def _shorten(self, file: Path, below: str | None, size: int) -> tuple[Path | None, str | None]:
        """A new disk layer and its parent: none if it is empty, merged downward if the chain is too deep."""
        from zeish_kernel.store.chain import Chain
        from zeish_kernel.store.qcow2 import Qcow2Writer

        with Chain("disk", [file]) as new:
            if below and not len(new.blocks()):
                file.unlink()
                return None, below
        with self.reading():
            kept = self.whole_chain(below)
            if len(kept) < MAX_DISK_DEPTH:
                return file, below
            # Taking along only layers of the like size keeps the rewriting logarithmic, as in an LSM tree.
            taken = [kept.pop()]
            while len(kept) > 1 and kept[-1].bytes <= sum(layer.bytes for layer in taken):
                taken.insert(0, kept.pop())
            merged = self.scratch()
            try:
                with self.opened("disk", taken, file) as chain, Qcow2Writer(merged, size) as writer:
                    chain.merge_into(writer)
                merged.replace(file)
            finally:
                merged.unlink(missing_ok=True)
        return file, kept[-1].id

    def _add_layer(self, db: Connection, kind: Kind, parent: str | None, file: Sealed) -> str:
        layer = new_id()
        name, size = self.admit(file)
        db.execute(
            "INSERT INTO layers VALUES (?, ?, ?, ?, ?, ?, NULL)", (layer, kind, parent, name, size, boot_id())
        )
        return layer

    def admit(self, file: Sealed) -> tuple[str, int]:
        """Move a file in, inside the transaction that will name it. Returns its name and size on disk."""
        return layer_files.admit(self.stamps, file, self.files)

    def replace_file(self, layer: Layer, file: Sealed, parent: str | None) -> bool:
        """Give a layer another file of the same effect on `parent`, unless someone has since it was looked up."""
        fsync(file.path)
        with self.db.transaction(durable=True) as db:
            if layer not in self.layers(layer.id)[-1:]:
                return False
            name, size = self.admit(file)
            fsync(self.files)
            query = (
                "UPDATE layers SET parent = ?, file = ?, bytes = ?, boot = NULL, digest = NULL WHERE id = ?"
            )
            db.execute(query, (parent, name, size, layer.id))
        return True

    def attach(self, nodes: Sequence[Node], data: bytes) -> None:
        """Keep opaque bytes for as long as one of these nodes."""
        file = self.scratch()
        with self.needing_room():
            file.write_bytes(data)
            fsync(file)
            sealed = seal(file)
            with self.db.transaction() as db:
                name, _ = self.admit(sealed)
                fsync(self.files)
                db.executemany("UPDATE nodes SET attachment = ? WHERE id = ?", [(name, n.id) for n in nodes])

    def attachment(self, node: Node) -> bytes | None:
        with self.reading():
            row = self.db.connection.execute(
                "SELECT attachment FROM nodes WHERE id = ?", (node.id,)
            ).fetchone()
            if not row or not row[0]:
                return None
            layer_files.verify(self.stamps, self.files / row[0])
            return (self.files / str(row[0])).read_bytes()

    def sync(self) -> None:
        """Put on disk every snapshot and name that may still be only in memory, whoever made it."""
        with self.needing_room():
            if pending := self.db.connection.execute("SELECT id, file FROM layers WHERE boot IS NOT NULL"):
                for _, name in pending:
                    with contextlib.suppress(FileNotFoundError):  # collected meanwhile
                        fsync(self.files / name)
                fsync(self.files)
                with self.db.transaction(durable=True) as db:
                    db.executemany("UPDATE layers SET boot = NULL WHERE id = ? AND file = ?", pending)
        # Collection must work on a full disk. The mirror catches up when there is room.
        with contextlib.suppress(StoreFull), self.needing_room():
            self.mirror.update()

    def _opened(self) -> None:
        if not self.db.connection.execute("SELECT 1 FROM layers LIMIT 1"):
            self.mirror.audit()
        self._drop_unsynced()
        if self.db.connection.execute(_WITHOUT_CHECKSUM):
            with self.needing_room(), locked(self.folder / "upgrade.lock"):
                for name, kind in self.db.connection.execute(_WITHOUT_CHECKSUM):
                    self._add_checksum(self.files / name, kind)
            self.sync()

    def _add_checksum(self, old: Path, kind: Kind | None) -> None:
        """Migrate a file from before 0.1.0. One that can't be read gets none, and so counts as damaged."""
        from zeish_kernel.store.chain import Chain

        try:
            if kind:
                with Chain(kind, [old]) as chain:
                    chain.blocks()
            new = old.with_name(f"{old.name[:16]}.{layer_files.checksum(old)}")
        except (SnapshotError, OSError):
            return
        with self.db.transaction(durable=True) as db:
            new.unlink(missing_ok=True)  # a killed process may have got this far
            new.hardlink_to(old)
            fsync(self.files)
            db.execute("UPDATE layers SET file = ? WHERE file = ?", (new.name, old.name))
            db.execute("UPDATE nodes SET attachment = ? WHERE attachment = ?", (new.name, old.name))

    def _drop_unsynced(self) -> None:
        """After a power cut, forget whatever rests on a layer that may not have reached the disk."""
        suspect = "SELECT id FROM layers WHERE boot != :boot"
        boot = {"boot": boot_id()}
        if not self.db.connection.execute(suspect, boot).fetchone():
            return
        lost = f"""WITH RECURSIVE lost(id) AS (
            {suspect} UNION SELECT layers.id FROM layers JOIN lost ON layers.parent = lost.id)"""
        with self.db.transaction(durable=True) as db:
            for id, file in db.execute("SELECT id, file FROM layers WHERE boot != :boot", boot):
                if (copy := self.mirror.read("layers", id)) and copy[3] == file and copy[5] is None:
                    db.execute(
                        "UPDATE layers SET boot = NULL WHERE id = ?", (id,)
                    )  # the mirror saw its fsync
            db.execute(f"{lost} DELETE FROM nodes WHERE memory IN lost OR disk IN lost", boot)
            db.execute(f"{lost} DELETE FROM layers WHERE id IN lost", boot)

    def note(self, key: str) -> str | None:
        row = self.db.connection.execute("SELECT value FROM notes WHERE key = ?", (key,)).fetchone()
        return str(row[0]) if row else None

    def set_note(self, key: str, value: str | None) -> None:
        with self.needing_room(), self.db.transaction() as db:
            db.execute("DELETE FROM notes WHERE key = ?", (key,))
            if value is not None:
                db.execute("INSERT INTO notes VALUES (?, ?, ?)", (key, value, time.time()))
