"""What builds leave for the next ones: uploads, cached steps and pulled images. All of it gives way to a quota."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from zeish_kernel.api.exceptions import NotEnoughSpaceException
from zeish_kernel.base.files import fsync
from zeish_kernel.base.locks import locked
from zeish_kernel.base.sizes import format_size
from zeish_kernel.errors import StoreFull
from zeish_kernel.images import catalog
from zeish_kernel.sandboxes.host import Host
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.store import names
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import new_id

UPLOAD_SECONDS = 3600
"""How long an upload's address lasts, and how long its files surely wait for their build."""
_CACHED_STEPS = 100
_CACHED_UPLOADS = 1 << 30
_BATCH = 4 << 20


def step_ref(host: Host, key: str) -> Ref:
    """As an automatic snapshot it ages out, and gives way to the store's own limit."""
    return Ref(host.templates.cache_scope, "auto", f"step {key}")


def upload_file(host: Host, digest: str) -> Path:
    return host.templates.folder("uploads") / f"{digest}.tar"


def claim_upload(host: Host, digest: str) -> bool:
    """Whether it is there. If so it now counts as new."""
    try:
        os.utime(upload_file(host, digest))
    except FileNotFoundError:
        return False
    return True


def largest(host: Host) -> int:
    """Of an upload or a pulled image. More wouldn't fit a machine's disk."""
    return host.settings(Origin("", "", {}, 0)).disk


def too_large(what: str, most: int) -> NotEnoughSpaceException:
    return NotEnoughSpaceException(
        f"{what} takes more than the {format_size(most)} that there is room for",
        "make it smaller, or delete templates, snapshots or volumes",
    )


async def receive(host: Host, chunks: AsyncIterator[bytes], path: Path, most: int, what: str) -> None:
    """Write a file, for as long as the tenant has room."""
    batch, size = bytearray(), 0
    with host.store.needing_room(), path.open("wb") as file:
        async for chunk in chunks:
            batch += chunk
            if (size := size + len(chunk)) > most:
                raise too_large(what, most)
            if len(batch) >= _BATCH:
                await asyncio.to_thread(file.write, batch)
                batch = bytearray()
                await host.room_to_store()
        await asyncio.to_thread(file.write, batch)


async def store_upload(host: Host, digest: str, chunks: AsyncIterator[bytes]) -> None:
    """It is never read here: only the build's machine unpacks it."""
    await host.templates.all()  # whose first reading clears drafts away
    path = upload_file(host, digest)
    draft = path.with_name(f"{new_id()}.draft")
    try:
        await receive(host, chunks, draft, largest(host), "The upload")
        await asyncio.to_thread(fsync, draft)
        await host.room_to_store()
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


async def trim(host: Host, unwanted: Collection[str] = ()) -> None:
    """Free what no template needs. The caches keep no more than the room that is left beside them.

    `unwanted` are steps and uploads that go in any case.
    """
    from zeish_kernel.store import gc

    store, left = host.store, 0
    for key in unwanted:
        await store.call(names.drop, store, step_ref(host, key))
    with contextlib.suppress(StoreFull):
        left = int(min(await host.room_to_store(), largest(host)))
    await store.call(gc.evict, store, host.templates.cache_scope, gc.Budget(_CACHED_STEPS, left))
    await _trim_uploads(host, min(left, _CACHED_UPLOADS), unwanted)
    await _collect(host)


async def give_way(host: Host) -> bool:
    """Empty the caches, for a tenant that needs their room. Returns whether they held anything."""
    store, scope = host.store, host.templates.cache_scope
    if had_steps := bool(await store.call(names.reachable, store, scope, templates=False)):
        await store.call(names.drop_scope, store, scope)
        await _collect(host)
    return await _trim_uploads(host, 0) or had_steps


async def _trim_uploads(host: Host, most: int, unwanted: Collection[str] = ()) -> bool:
    """Those that a build may be waiting for stay. Returns whether any went."""
    builds = (build for one in (await host.templates.all()).values() for build in one.builds.values())
    begun = [build.created_at.timestamp() for build in builds if build.status in ("waiting", "building")]
    needed_since = min([time.time(), *(at - 1 for at in begun if at > time.time() - 3 * UPLOAD_SECONDS)])

    def remove() -> bool:
        used, removed = 0, False
        with contextlib.suppress(FileNotFoundError):  # another request is doing the same
            for path in sorted(host.templates.files("uploads", "*.tar"), key=os.path.getmtime, reverse=True):
                facts = path.stat()
                used += facts.st_blocks * 512
                if (used > most or path.stem in unwanted) and facts.st_mtime < needed_since:
                    path.unlink()
                    removed = True
        return removed

    return await asyncio.to_thread(remove)


async def _collect(host: Host) -> None:
    from zeish_kernel.store import gc

    await asyncio.to_thread(gc.collect, host.store)
    if not host.templates.pulling.locked():
        async with host.templates.pulling:
            await host.store.call(_remove_unused_images, host)


def _remove_unused_images(host: Host) -> None:
    from zeish_kernel.store import gc

    if not (marks := host.templates.files("images")):
        return
    with locked(host.store.folder / "gc.lock"):
        used, files = gc.images_in_use(host.store), catalog.files(host.store.home)
        for mark in marks:
            if (image := mark.name.partition("-")[2]) not in used:
                if file := files.get(image):
                    file.unlink(missing_ok=True)
                    file.with_suffix(".json").unlink(missing_ok=True)
                mark.unlink()
