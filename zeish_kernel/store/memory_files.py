"""Flat memory files: a cache of what VMMs map, each named for the layer whose chain it equals.

A machine holds a shared lock on its file, so all clones of a snapshot share one. Only a file that nobody
holds is patched. None is ever fsynced, so they are kept in a folder named for the host's boot.

A file is made from verified layers, and stamped. If it is touched after that, it is compared with those layers,
so a patch needs no pass over the rest of the file for a checksum of its own.

A template's file is no cache: it takes its layer's place in the store, so that the template is kept once.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from zeish_kernel.base.files import matching
from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import locked, try_lock
from zeish_kernel.base.stamps import boot_id
from zeish_kernel.errors import SnapshotDamaged
from zeish_kernel.store import layer_files
from zeish_kernel.store.layer import data_extents
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Layer, Store

if TYPE_CHECKING:
    from zeish_kernel.store.overlay import Overlay

MAX_IDLE = 3
"""How many files that no machine maps are kept, apart from the templates'."""
SPILL = Path("/dev/shm")
_FICLONE = 0x40049409
_STEP = 4 << 20


def _folder(store: Store) -> Path:
    return store.home.folder("store", "flats", boot_id())


def layers(store: Store) -> set[str]:
    """Those that have a file."""
    return {path.name for path in _folder(store).iterdir() if not path.suffix}


def _templates(store: Store) -> dict[str, str]:
    """Their ids, by their layers'."""
    query = "SELECT memory, id FROM nodes JOIN refs ON node = id WHERE kind = 'template'"
    return dict(store.db.connection.execute(query))


@contextmanager
def _holding(path: Path, *, shared: bool) -> Iterator[int | None]:
    """The file, open and locked, if it is there and that needs no wait."""
    try:
        fd = os.open(path, os.O_RDONLY if shared else os.O_RDWR)
    except FileNotFoundError:
        yield None
        return
    try:
        try:
            ours = try_lock(fd, shared=shared) and os.path.samestat(os.fstat(fd), path.stat())
        except FileNotFoundError:
            ours = False
        yield fd if ours else None
    finally:
        os.close(fd)


def cached_path(store: Store, layer: str) -> Path:
    return _folder(store) / layer


def _flat_layer(store: Store, layer: str) -> Path | None:
    """The layer's own file, if a VMM can map that."""
    chain = store.layers(layer)
    return store.files / chain[0].file if len(chain) == 1 and layer_files.is_flat(chain[0].file) else None


def checksum_of(store: Store, layer: str, link: Path) -> str:
    """What the stamp of a file that `checkout` has linked says."""
    flat = _flat_layer(store, layer)
    return layer_files.named_checksum(flat) if flat and flat.samefile(link) else layer


def is_whole(store: Store, layer: str, size: int, path: Path) -> bool:
    """Whether a file of this size has the content of a layer's chain."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file, store.chain("memory", layer) as chain:
            return os.fstat(file.fileno()).st_size == size and chain.equals_flat(file.fileno())

    return store.stamps.verify(path, layer, matches)


def pack(store: Store, layer: str, target: Path) -> bool:
    """Write a layer's whole chain as one new layer, from its file. Returns whether there was a file to trust."""
    from zeish_kernel.store.pages import PageWriter

    path = cached_path(store, layer)
    with _holding(path, shared=True) as fd:
        if fd is None or not store.stamps.holds(path, layer):
            return False
        with PageWriter(target) as writer:
            for start, end in data_extents(fd):
                for at in range(start - start % writer.block_size, end, _STEP):
                    size = min(_STEP, end - at + -end % writer.block_size)
                    writer.add(at // writer.block_size, os.pread(fd, size, at))
            writer.finish()
    return True


def share(store: Store, node: Node, link: Path) -> int | None:
    """If the node's file is there and whole, link it at `link` and return a descriptor that holds it."""
    assert node.memory
    with store.reading():
        if flat := _flat_layer(store, node.memory):
            layer_files.verify(store.stamps, flat)
            store.stamps.link(flat, link)
            return os.open(link, os.O_RDONLY)
    path = cached_path(store, node.memory)
    with _holding(path, shared=True) as fd:
        if fd is None:
            return None
        if not is_whole(store, node.memory, node.manifest.platform.hardware.memory, path):
            path.unlink(missing_ok=True)
            return None
        with store.stamps.renewing(path):
            os.link(path, link)
            os.utime(fd, ns=(time.time_ns(), os.fstat(fd).st_mtime_ns))
        return os.dup(fd)


def checkout(store: Store, node: Node, link: Path) -> int:
    """Like `share`, for a pinned node whose file may have to be made first."""
    try:
        while (fd := share(store, node, link)) is None:
            prepare(store, node)
        return fd
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
    # A full disk must not keep a user from a snapshot, so this one file goes to memory.
    store.release_reserve()
    spilled = SPILL / f"zeish-{os.urandom(16).hex()}"
    link.symlink_to(spilled)
    fd = os.open(spilled, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        _fill(store, node, fd)
        store.stamps.put(spilled, str(node.memory))
    except BaseException:
        os.close(fd)
        raise
    return fd


def checkout_nearest(store: Store, node: Node, link: Path) -> tuple[int, str, Overlay | None]:
    """Like `checkout`, but an ancestor's file may do. Also returns that file's layer, and what the node has beyond it.

    The layers that the overlay maps are linked beside `link`.
    """
    assert node.memory
    with store.reading(), contextlib.ExitStack() as stack:
        base, above = _nearest(store, node)
        if base and above:
            from zeish_kernel.store import overlay

            with store.opened("memory", above) as chain:
                found = overlay.read(chain)
            if found:
                ancestor = replace(node, memory=base)
                if template := _templates(store).get(base):
                    stack.enter_context(store.pinned(template))
                if (fd := (checkout if template else share)(store, ancestor, link)) is not None:
                    stack.callback(os.close, fd)
                    for name in {stretch.file for stretch in found.stretches} - {""}:
                        store.stamps.link(store.files / name, link.with_name(name))
                    return os.dup(fd), base, found
    return checkout(store, node, link), node.memory, None


def _nearest(store: Store, node: Node) -> tuple[str | None, list[Layer]]:
    """The newest of a node's layers that has a file or is a template's, and the layers above it."""
    chain, bases = store.whole_chain(node.memory), layers(store) | _templates(store).keys()
    places = [place for place, layer in enumerate(chain) if layer.id in bases]
    return (chain[places[-1]].id, chain[places[-1] + 1 :]) if places else (None, chain)


def anticipate(store: Store, node: Node, *, overlays: bool) -> None:
    """Prepare a pinned node's file if a machine would have to wait for it. `overlays` is whether its VMM takes one."""
    if overlays:
        from zeish_kernel.store import overlay

        with store.reading():
            base, above = _nearest(store, node)
            if base:
                with store.opened("memory", above) as chain:
                    if overlay.fits(chain):
                        return
    prepare(store, node)


def discard_spill(link: Path) -> None:
    """Delete the file in memory that `checkout` may have put behind `link`."""
    if (
        link.is_symlink()
        and (spilled := link.readlink()).parent == SPILL
        and spilled.name.startswith("zeish-")
    ):
        spilled.unlink(missing_ok=True)


def prepare(store: Store, node: Node) -> None:
    """Have a file for a pinned node, by the cheapest way: a reflink, a patch, or a sparse copy.

    One that won't fit is never begun: running machines suffer from a full disk, however briefly it is so.
    """
    assert node.memory
    folder = _folder(store)
    with locked(folder / f"{node.memory}.lock"):
        if (folder / node.memory).exists() or _flat_layer(store, node.memory):
            return
        draft, chain = store.scratch(), store.layers(node.memory)
        is_template = len(chain) == 1 and node.memory in _templates(store)
        try:
            if is_template or not _derive(store, node, draft):
                if not store.has_room(_size(store, node.memory)):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                with draft.open("wb") as file:
                    draft.chmod(0o600)
                    _fill(store, node, file.fileno())
            if is_template:
                return _become_layer(store, chain[0], draft)
            with _holding(draft, shared=True):  # so that nobody takes it before it has its stamp
                draft.rename(folder / node.memory)
                store.stamps.put(folder / node.memory, node.memory)
        finally:
            draft.unlink(missing_ok=True)
    trim(store)


def _become_layer(store: Store, layer: Layer, draft: Path) -> None:
    from zeish_kernel.store import pages

    with draft.open("r+b") as file, store.chain("memory", layer.id) as chain:
        pages.finish_flat(file.fileno(), chain.indexes[0])
    store.replace_file(layer, layer_files.Sealed(draft, layer_files.flat_checksum(draft)), None)


def _size(store: Store, layer: str) -> int:
    """No less than the space that a layer's file takes."""
    with store.chain("memory", layer) as chain:
        stored = sum(int((index.offsets != 0).sum()) for index in chain.indexes)
        return min(len(chain.blocks()), stored) * chain.block_size


def _fill(store: Store, node: Node, fd: int) -> None:
    os.ftruncate(fd, node.manifest.platform.hardware.memory)
    with store.chain("memory", node.memory) as chain:
        chain.write_flat(fd)


def _apart(one: list[Layer], other: list[Layer]) -> list[Layer] | None:
    """The layers on the tree's path between two chains, if they are of one tree."""
    return list(set(one) ^ set(other)) if one and other and one[0] == other[0] else None


def _derive(store: Store, node: Node, draft: Path) -> bool:
    folder, templates = _folder(store), _templates(store)
    target = store.layers(node.memory)
    whole, sources = _size(store, target[-1].id), {name: (folder / name, name) for name in os.listdir(folder)}
    if flat := _flat_layer(store, target[0].id):
        sources[target[0].id] = flat, layer_files.named_checksum(flat)
    costs = {
        name: sum(layer.bytes for layer in path)
        for name in sources
        if (path := _apart(store.layers(name), target))
    }
    for name in sorted(costs, key=costs.__getitem__):
        if not store.stamps.holds(*sources[name]):
            continue
        with store.reading():
            if not (path := _apart(store.layers(name), store.layers(node.memory))):
                continue
            try:
                with store.opened("memory", path) as between:
                    blocks = between.blocks()
            except SnapshotDamaged:  # perhaps on the other file's branch alone
                continue
        if (patch := len(blocks) * between.block_size) >= whole or not store.has_room(patch):
            continue
        if not (_reflink(sources[name][0], draft) or (name not in templates and _take(folder / name, draft))):
            continue
        with draft.open("r+b") as file, store.chain("memory", node.memory) as chain:
            file.truncate(node.manifest.platform.hardware.memory)
            chain.write_flat(file.fileno(), blocks)
        return True
    return False


def _reflink(source: Path, draft: Path) -> bool:
    with _holding(source, shared=True) as fd, contextlib.suppress(OSError):
        if fd is not None:
            with draft.open("wb") as file:
                draft.chmod(0o600)
                fcntl.ioctl(file, _FICLONE, fd)
            return True
    return False


def _take(source: Path, draft: Path) -> bool:
    with _holding(source, shared=False) as fd:
        if fd is not None:
            source.rename(draft)
        return fd is not None


def trim(store: Store, keep: int = MAX_IDLE) -> None:
    """Delete idle files beyond the `keep` last used, those of layers that are gone, and earlier boots'."""
    folder, templates = _folder(store), _templates(store)
    for other in folder.parent.iterdir():
        if other != folder:
            shutil.rmtree(other, ignore_errors=True)
    used = {}
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            used[path] = path.stat().st_atime
    known = {layer for (layer,) in store.db.connection.execute("SELECT id FROM layers")}
    for path in sorted(used, key=used.__getitem__, reverse=True):
        if path.suffix == ".lock":
            if path.stem not in known:
                path.unlink(missing_ok=True)
        elif path.name not in templates:
            with _holding(path, shared=False) as fd:
                if fd is not None and keep and path.name in known:
                    keep -= 1
                elif fd is not None:
                    path.unlink()


def delete_idle(home: Home) -> None:
    """Delete every file that no machine maps, the templates' too. This needs neither the database nor any room."""
    for path in matching(home.path, "store/flats/*/*"):
        if not path.suffix:
            delete_if_idle(path)


def delete_if_idle(path: Path) -> bool:
    with _holding(path, shared=False) as fd:
        if fd is not None:
            path.unlink()
        return fd is not None
