"""The workspace's calls. A path in them is relative to the root, unless it begins with a slash."""

from __future__ import annotations

import errno
import glob
import os
import stat
import threading
from collections.abc import Iterator
from typing import Any

from zeish_guest.sandboxd import contexts
from zeish_guest.sandboxd.calls import Call, hub, on_wake, service
from zeish_guest.sandboxd.processes import defaults
from zeish_guest.workspace import changes
from zeish_guest.workspace.record import BARE, JOURNAL, mark
from zeish_guest.workspace.replica import Replica
from zeish_guest.workspace.waiters import waiters

_PIECE = 256 * 1024
_starting = threading.Lock()
_started: Replica | None = None


def _replica() -> Replica:
    global _started
    with _starting:
        _started = _started or Replica()
        return _started


def _no_files_to_send() -> bool:
    if not _started or not _started.lock.acquire(blocking=False):
        return False
    try:
        return hasattr(_started, "changes") and _started.changes.none()
    finally:
        _started.lock.release()


hub.no_files_to_send = _no_files_to_send


@on_wake
def _woke(args: dict[str, Any]) -> None:
    waiters.expect_host(bool(args.get("workspace")))
    if not _started:
        if os.path.exists(JOURNAL):  # a boot: placeholders read as zeros until they are guarded again
            _replica()
    elif _started.record.facts:
        # What was written before the snapshot is the original's to send, and may be older than the host's.
        with _started.lock:
            _started.accept_changes()


@service("workspace.record")
def record(call: Call) -> dict[str, Any]:
    """What this machine has been given. One that has a root keeps it, unless it is to `move`."""
    replica, args = _replica(), call.args
    with replica.lock:
        record = replica.record
        if not record.facts or (args["move"] and replica.root != args["root"]):
            replica.begin(args["root"], args["born"])
        return {**record.facts, "versions": dict(record.versions), "gates": list(record.gates)}


@service("workspace.apply")
def apply(call: Call) -> dict[str, Any]:
    replica = _replica()
    with replica.lock:
        return {"failed": replica.apply(call.args["steps"], call.blobs, call.args.get("gate"))}


@service("workspace.lift")
def lift(call: Call) -> dict[str, Any]:
    replica = _replica()
    with replica.lock:
        replica.lift(call.args["gate"])
    return {}


@service("workspace.wants")
def wants(call: Call) -> None:
    waiters.report(call)


@service("workspace.pending")
def pending(call: Call) -> dict[str, Any]:
    """The sources of the placeholders, by key."""
    replica = _replica()
    with replica.lock:
        return {"sources": {key: row[0] for key, row in replica.record.placeholders.items()}}


@service("workspace.fill")
def fill(call: Call) -> dict[str, Any]:
    """The content follows, a blob a message, until a message with none."""
    _replica().fill(call.args["key"], call.pieces())
    return {}


@service("workspace.deny")
def deny(call: Call) -> dict[str, Any]:
    waiters.release(call.args["key"], errno.EIO)
    return {}


@service("workspace.changes")
def changed(call: Call) -> dict[str, Any]:
    replica = _replica()
    with replica.lock:
        files, skipped = replica.changes.find()
    return {"files": [[path, path, now] for path, now in files.items()], "skipped": skipped}


@service("workspace.find")
def find(call: Call) -> dict[str, Any]:
    """The files at a `path`, or those matching `globs` that have changed: each one's path, name and mark.

    A name is relative to the root, or for globs to the working folder. For what lies elsewhere it is a
    slash and then the path from the folder that holds the match.
    """
    replica, globs = _replica(), call.args.get("globs")
    kernel = contexts.running()
    cwd = os.readlink(f"/proc/{kernel.pid}/cwd") if kernel else defaults.cwd
    if globs is None:
        tops, base = [os.path.join(cwd, call.args["path"])], replica.root
    else:
        # Nothing behind a gate has changed, so ** need not wait for it.
        here, base = BARE + cwd, cwd
        found = [name for pattern in globs for name in glob.glob(pattern, root_dir=here, recursive=True)]
        tops = [os.path.join(cwd, name) for name in found]
    files: dict[str, list[Any]] = {}
    skipped = {}
    for top in map(os.path.normpath, tops):
        prefix = BARE if globs and top.startswith(f"{replica.root}/") else ""
        for full, status, why in changes.walk(prefix + top):
            full = full.removeprefix(prefix)
            path, name = full.removeprefix(f"{replica.root}/"), full.removeprefix(f"{base}/")
            if name == full:
                name = "/" + os.path.relpath(full, os.path.dirname(top))
            if globs and not replica.changes.differs(path, status):
                continue
            if why:
                skipped[path] = why
            elif stat.S_ISREG(status.st_mode):
                files.setdefault(path, [path, name, mark(status)])
    return {"files": list(files.values()), "skipped": skipped}


@service("workspace.read")
def read(call: Call) -> None:
    """Send the first `size` bytes of each of `files`, as blobs. Each blob's state is more, end or failed."""
    root = _replica().root
    states: list[str] = []
    blobs: list[bytes] = []
    held = 0
    for path, size in call.args["files"]:
        for state, piece in _pieces(os.path.join(root, path), size):
            states.append(state)
            blobs.append(piece)
            held += len(piece)
            if held >= _PIECE:
                call.send({"states": states}, *blobs)
                states, blobs, held = [], [], 0
    call.send({"states": states}, *blobs)


def _pieces(path: str, size: int) -> Iterator[tuple[str, bytes]]:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            while (piece := file.read(min(size, _PIECE)) or b"") and len(piece) < size:
                size -= len(piece)
                yield "more", piece
    except OSError:
        yield "failed", b""
    else:
        yield "end", piece
