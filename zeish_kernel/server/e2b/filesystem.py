"""E2B's `filesystem.Filesystem` service: entries, folders and watchers."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import AsyncIterator
from typing import Any

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException, SandboxException
from zeish_kernel.kernel.message import Json
from zeish_kernel.server.e2b.rpc import AlreadyExists, Rpc, method

_TYPES = {r.FileType.FILE: "FILE", r.FileType.DIR: "DIRECTORY", r.FileType.SYMLINK: "SYMLINK"}
_WAIT_SECONDS = 30


def _entry(entry: r.EntryInfo) -> Json:
    """A link has the type of what it leads to, and the whole path of that."""
    target = entry.symlink_target
    return {
        "name": entry.name,
        "type": f"FILE_TYPE_{_TYPES[entry.symlink_target_type or entry.type]}",
        "path": entry.path,
        "size": entry.size,
        "mode": entry.mode,
        "permissions": entry.permissions,
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": entry.modified_time.isoformat(),
        "symlinkTarget": target and posixpath.join(posixpath.dirname(entry.path), target),
        "isSymlink": entry.type == r.FileType.SYMLINK,
        "metadata": entry.metadata or {},
    }


def _event(event: r.FilesystemEvent) -> Json:
    entry = event.entry and _entry(event.entry)
    return {"name": event.name, "type": f"EVENT_TYPE_{event.type.upper()}", "entry": entry}


async def _place(rpc: Rpc, message: Json) -> dict[str, Any]:
    user = await rpc.caller()
    return {"path": rpc.from_home(message.get("path"), user), "user": user}


@method("filesystem.Filesystem/Stat")
async def stat(rpc: Rpc, message: Json) -> Json:
    return {"entry": _entry(await rpc.call(ops.GetFile, **await _place(rpc, message)))}


@method("filesystem.Filesystem/MakeDir")
async def make_dir(rpc: Rpc, message: Json) -> Json:
    if not (await rpc.call(ops.MakeFolder, **await _place(rpc, message))).done:
        raise AlreadyExists("The folder is there already.")
    made: Json = await stat(rpc, message)
    return made


@method("filesystem.Filesystem/Move")
async def move(rpc: Rpc, message: Json) -> Json:
    user = await rpc.caller()
    old, new = (
        message.get(name) and rpc.from_home(message[name], user) for name in ("source", "destination")
    )
    return {"entry": _entry(await rpc.call(ops.RenameFile, old_path=old, new_path=new, user=user))}


@method("filesystem.Filesystem/ListDir")
async def list_dir(rpc: Rpc, message: Json) -> Json:
    entries = await rpc.call(ops.ListFiles, **await _place(rpc, message), depth=message.get("depth") or 1)
    return {"entries": [*map(_entry, entries)]}


@method("filesystem.Filesystem/Remove")
async def remove(rpc: Rpc, message: Json) -> Json:
    if not message.get("path"):  # elsewhere that is the home
        raise InvalidArgumentException("`path` is empty", "name what is to be removed")
    await rpc.call(ops.RemoveFile, **await _place(rpc, message))
    return {}


@method("filesystem.Filesystem/CreateWatcher")
async def create_watcher(rpc: Rpc, message: Json) -> Json:
    options = {"recursive": message.get("recursive"), "include_entry": message.get("includeEntry")}
    return {
        "watcherId": (await rpc.call(ops.CreateWatcher, **await _place(rpc, message), **options)).watcher_id
    }


@method("filesystem.Filesystem/GetWatcherEvents")
async def take_events(rpc: Rpc, message: Json) -> Json:
    return {"events": [*map(_event, await rpc.call(ops.TakeEvents, watcher_id=message.get("watcherId")))]}


@method("filesystem.Filesystem/RemoveWatcher")
async def remove_watcher(rpc: Rpc, message: Json) -> Json:
    await rpc.call(ops.RemoveWatcher, watcher_id=message.get("watcherId"))
    return {}


async def _stop_watching(rpc: Rpc, watcher: Json) -> None:
    with contextlib.suppress(SandboxException):
        if rpc.host.box(rpc.sandbox_id).live:  # a paused one isn't woken for this
            await remove_watcher(rpc, watcher)


@method("filesystem.Filesystem/WatchDir", {"keepalive": {}})
async def watch_dir(rpc: Rpc, message: Json) -> AsyncIterator[Json]:
    watcher = await create_watcher(rpc, message)
    try:
        yield {"start": {}}
        while True:
            for event in await rpc.call(ops.TakeEvents, watcher_id=watcher["watcherId"], wait=_WAIT_SECONDS):
                yield {"filesystem": _event(event)}
    finally:
        rpc.host.tasks.spawn(_stop_watching(rpc, watcher))
