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


async def room(host: Host) -> float:
    """What the tenant may still store, once its caches have made way."""
    try:
        return await host.room_to_store()
    except StoreFull:
        await trim(host)
        return await host.room_to_store()


async def most_for_one(host: Host) -> int:
    """Of an upload or a pulled image. More wouldn't fit a machine's disk either."""
    return int(min(await room(host), host.settings(Origin("", "", {}, 0)).disk))


def too_large(what: str, most: int) -> NotEnoughSpaceException:
    return NotEnoughSpaceException(
        f"{what} takes more than the {format_size(most)} that there is room for",
        "make it smaller, or delete templates, snapshots or volumes",
    )


async def receive(host: Host, chunks: AsyncIterator[bytes], path: Path, most: int, what: str) -> int:
    """Write a file that counts towards the tenant's storage as it grows. Returns its size."""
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
    return size


async def store_upload(host: Host, digest: str, chunks: AsyncIterator[bytes]) -> None:
    """It is never read here: only the build's machine unpacks it."""
    await host.templates.all()  # whose first reading clears drafts away
    path = upload_file(host, digest)
    draft = path.with_name(f"{new_id()}.draft")
    try:
        await receive(host, chunks, draft, await most_for_one(host), "The upload")
        await asyncio.to_thread(fsync, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


async def trim(host: Host, unwanted: Collection[str] = ()) -> None:
    """Free what no template needs. The caches keep no more than the room that is left beside them.

    `unwanted` are steps and uploads that go in any case.
    """
    from zeish_kernel.store import gc

    store, shelf, left = host.store, host.templates, 0.0
    for key in unwanted:
        await store.call(names.drop, store, step_ref(host, key))
    with contextlib.suppress(StoreFull):
        left = await host.room_to_store()
    if left:
        most = int(min(left, host.settings(Origin("", "", {}, 0)).snapshot_quota))
        await store.call(gc.evict, store, shelf.cache_scope, gc.Budget(_CACHED_STEPS, most))
    else:
        await store.call(names.drop_scope, store, shelf.cache_scope)
    builds = (build for template in (await shelf.all()).values() for build in template.builds.values())
    begun = [build.created_at.timestamp() for build in builds if build.status in ("waiting", "building")]
    needed_since = min([time.time(), *(at - 1 for at in begun if at > time.time() - 3 * UPLOAD_SECONDS)])
    most_uploads = min(left, _CACHED_UPLOADS)
    await asyncio.to_thread(_trim_uploads, shelf.folder("uploads"), most_uploads, needed_since, unwanted)
    await asyncio.to_thread(gc.collect, store)
    if not shelf.pulling.locked():
        async with shelf.pulling:
            await store.call(_remove_unused_images, host)


def _trim_uploads(folder: Path, most: float, needed_since: float, unwanted: Collection[str]) -> None:
    with contextlib.suppress(FileNotFoundError):  # another build is doing the same
        for path in sorted(folder.glob("*.tar"), key=os.path.getmtime, reverse=True):
            facts = path.stat()
            most -= facts.st_blocks * 512
            if (most < 0 or path.stem in unwanted) and facts.st_mtime < needed_since:
                path.unlink()


def _remove_unused_images(host: Host) -> None:
    from zeish_kernel.store import gc

    if not (marks := list(host.templates.folder("images").iterdir())):
        return
    with locked(host.store.folder / "gc.lock"):
        used, files = gc.images_in_use(host.store), catalog.files(host.store.home)
        for mark in marks:
            if (image := mark.name.partition("-")[2]) not in used:
                if file := files.get(image):
                    file.unlink(missing_ok=True)
                    file.with_suffix(".json").unlink(missing_ok=True)
                mark.unlink()
