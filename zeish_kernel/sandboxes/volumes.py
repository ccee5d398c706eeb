"""Volumes, and their files as a client reaches them, with no sandbox."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import posixpath
import stat
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from datetime import UTC, datetime
from typing import IO, Any

from zeish_guest.workspace.tree import ancestors, name_of
from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api import volumes as v
from zeish_kernel.api.exceptions import InvalidArgumentException, NotEnoughSpaceException
from zeish_kernel.base.guest_names import from_guest, to_guest
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.sandboxes.host import Host, handles, page
from zeish_kernel.workspace.entries import Entry
from zeish_kernel.workspace.volumes import volume as stored
from zeish_kernel.workspace.volumes.volume import Volume, VolumeGone

_CHUNK = 1 << 20
_FILE, _FOLDER = (Entry(mode, owner=stored.USER) for mode in (stat.S_IFREG | 0o666, stat.S_IFDIR | 0o777))
_LARGEST_LISTING = 16 << 20


@handles(v.CreateVolume)
async def create(host: Host, operation: v.CreateVolume) -> v.VolumeInfo:
    if not (volume := await host.volumes.create(operation.name)):
        raise v.VolumeException(
            f"There is a volume called {operation.name} already", "connect to it, or choose another name"
        )
    return v.VolumeInfo(volume.id, volume.name)


@handles(v.ListVolumes)
async def list_volumes(host: Host, operation: v.ListVolumes) -> ops.Page[v.VolumeInfo]:
    return page(
        operation, {name: v.VolumeInfo(one, name) for one, name in (await host.volumes.names()).items()}
    )


def _missing(text: str) -> v.VolumeNotFoundException:
    return v.VolumeNotFoundException(f"There is no volume {text!r}", "list the volumes, or create it")


async def named(host: Host, text: str) -> v.VolumeInfo:
    """An id goes before a name."""
    names = await host.volumes.names()
    if not (found := text if text in names else next((one for one in names if names[one] == text), "")):
        raise _missing(text)
    return v.VolumeInfo(found, names[found])


@handles(v.GetVolume)
async def get(host: Host, operation: v.GetVolume) -> v.VolumeInfo:
    return await named(host, operation.volume_id)


@handles(v.DestroyVolume)
async def destroy(host: Host, operation: v.DestroyVolume) -> r.Done:
    with contextlib.suppress(VolumeGone):
        if volume := await host.volumes.find(operation.volume_id):
            await host.volumes.destroy(volume)
            return r.Done()
    return r.Done(False)


@contextlib.asynccontextmanager
async def _opened(host: Host, operation: v.InVolume[Any]) -> AsyncIterator[tuple[Volume, str]]:
    """With the path from its root. As in a root of Linux, `..` leads no higher."""
    path = posixpath.normpath(f"/{to_guest(operation.path).lstrip('/')}")[1:]
    if path and (why := stored.objection(path)):
        raise InvalidArgumentException(f"No volume can have that path ({why})", "choose another")
    if not (volume := await host.volumes.find(operation.volume_id)):
        raise _missing(operation.volume_id)
    try:
        with host.store.needing_room(), _within_quota():
            yield volume, path
    except VolumeGone:
        raise _missing(operation.volume_id) from None


@contextlib.contextmanager
def _within_quota() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EDQUOT:
            raise
        raise NotEnoughSpaceException(
            f"The storage is used up, or {stored.MOST_ENTRIES:,} files are in the volume and those mounted with it",
            "delete files or snapshots",
        ) from None


def _shown(path: str) -> str:
    return f"/{from_guest(path)}"


def _stat(entry: Entry) -> v.VolumeEntryStat:
    kind = v.VolumeFileType("symlink" if entry.target else "file" if entry.is_file else "directory")
    path, when = _shown(entry.source), datetime.fromtimestamp(entry.mtime / 1e9, UTC)
    (uid, gid), size = entry.owner or stored.USER, entry.size if entry.is_file else len(entry.target)
    return v.VolumeEntryStat(
        name_of(path) or "/",
        kind,
        path,
        size,
        entry.mode & 0o777,
        uid,
        gid,
        when,
        when,
        when,
        entry.target or None,
    )


def _existing(volume: Volume, path: str) -> Entry:
    if not (entry := volume.get(path)):
        raise v.VolumePathNotFoundException(
            f"Volume {volume.name} has nothing at {_shown(path)}", "list its folders. No link is followed"
        )
    return entry


def _in_the_way(entry: Entry, cure: str = "give another path") -> v.VolumeException:
    kind = f"link to {entry.target}" if entry.target else "file" if entry.is_file else "folder"
    return v.VolumeException(f"{_shown(entry.source)} is a {kind}", cure)


def _with_rights(entry: Entry, operation: v.WithRights) -> Entry:
    given = operation.uid, operation.gid
    uid, gid = (
        old if new is None else new for old, new in zip(entry.owner or stored.USER, given, strict=True)
    )
    mode = entry.mode if operation.mode is None or entry.target else stat.S_IFMT(entry.mode) | operation.mode
    return entry._replace(mode=mode, owner=(uid, gid))


def _make_folders(volume: Volume, paths: list[str], like: Entry) -> None:
    for path in sorted(paths):
        if not (there := volume.get(path)):
            volume.put(path, stored.versioned(like._replace(mtime=time.time_ns())))
        elif not there.is_folder:
            raise _in_the_way(there)


@handles(v.GetVolumeFile)
async def get_file(host: Host, operation: v.GetVolumeFile) -> v.VolumeEntryStat:
    async with _opened(host, operation) as (volume, path):
        return _stat(await volume.run(lambda: _existing(volume, path)))


@handles(v.ListVolumeFiles)
async def list_files(host: Host, operation: v.ListVolumeFiles) -> list[v.VolumeEntryStat]:
    def listed() -> list[v.VolumeEntryStat]:
        if not (folder := _existing(volume, path)).is_folder:
            raise _in_the_way(folder, "list a folder")
        found, size = [], 0
        for entry in volume.below(path, operation.depth):
            if (size := size + len(entry.source) + len(entry.target)) > _LARGEST_LISTING:
                raise v.VolumeException("That listing has over 16 MiB of paths", "ask for less `depth`")
            found.append(_stat(entry))
        return sorted(found, key=lambda one: one.path)

    async with _opened(host, operation) as (volume, path):
        return await volume.run(listed)


@handles(v.ReadVolumeFile)
async def read_file(host: Host, operation: v.ReadVolumeFile) -> AsyncGenerator[bytes]:
    def opened() -> IO[bytes]:
        if not (entry := _existing(volume, path)).is_file:
            raise _in_the_way(entry, "read a file")
        return stack.enter_context(volume.reading(entry))

    async with _opened(host, operation) as (volume, path):
        with contextlib.ExitStack() as stack:
            file = await volume.run(opened)
            while chunk := await to_the_end(asyncio.to_thread(file.read, _CHUNK)):
                yield chunk


@handles(v.WriteVolumeFile)
async def write_file(host: Host, operation: v.WriteVolumeFile) -> v.VolumeEntryStat:
    volumes, draft, size = host.volumes, host.store.scratch(), 0

    def replaced() -> Entry | None:
        if (old := volume.get(path)) and (old.is_folder or not operation.force):
            raise _in_the_way(old, "give another path" if old.is_folder else "give `force` to replace it")
        return old

    def land() -> Entry:
        old = replaced()
        entry = _with_rights(old if old and old.is_file else _FILE, operation)
        with volume.changing(ceiling):
            _make_folders(volume, [*ancestors(path)], _FOLDER._replace(owner=entry.owner))
            content = volume.keep(draft)
            volume.put(path, stored.versioned(entry._replace(size=size, mtime=time.time_ns()), content))
        return _existing(volume, path)

    async with _opened(host, operation) as (volume, path):
        most = stored.charge(await volume.run(replaced)) + await volumes.ceiling()
        try:
            with volumes.use.arrival(most) as count, draft.open("wb") as file:
                async for chunk in operation.body:
                    count(len(chunk))
                    size += await to_the_end(asyncio.to_thread(file.write, chunk))
                file.flush()
                ceiling = await volumes.ceiling()
                return _stat(await volume.run(land))
        finally:
            await to_the_end(asyncio.to_thread(draft.unlink, missing_ok=True))


@handles(v.MakeVolumeFolder)
async def make_folder(host: Host, operation: v.MakeVolumeFolder) -> v.VolumeEntryStat:
    def make() -> Entry:
        if not operation.force:
            if there := volume.get(path):
                raise _in_the_way(there, "give another path, or `force` if a folder may be there")
            _existing(volume, posixpath.dirname(path))
        with volume.changing(ceiling):
            _make_folders(volume, [path, *ancestors(path)], _with_rights(_FOLDER, operation))
        return _existing(volume, path)

    async with _opened(host, operation) as (volume, path):
        ceiling = await host.volumes.ceiling()
        return _stat(await volume.run(make))


def _below_root(volume: Volume, path: str) -> Entry:
    if not path:
        raise InvalidArgumentException("A volume's root stays as it is", "give a path inside it")
    return _existing(volume, path)


@handles(v.UpdateVolumeFile)
async def update_file(host: Host, operation: v.UpdateVolumeFile) -> v.VolumeEntryStat:
    def update() -> Entry:
        old = _below_root(volume, path)
        with volume.changing(0):
            volume.put(path, stored.versioned(_with_rights(old, operation), stored.content_of(old), old))
        return _existing(volume, path)

    async with _opened(host, operation) as (volume, path):
        return _stat(await volume.run(update))


@handles(v.RemoveVolumeFile)
async def remove_file(host: Host, operation: v.RemoveVolumeFile) -> r.Done:
    def remove() -> None:
        doomed = [_below_root(volume, path).source, *(entry.source for entry in volume.below(path))]
        with volume.changing(0):
            for one in reversed(doomed):
                volume.put(one, None)

    async with _opened(host, operation) as (volume, path):
        await volume.run(remove)
    return r.Done()
