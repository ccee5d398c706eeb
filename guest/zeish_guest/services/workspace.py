"""The workspace's calls. A path in them is relative to the root, unless it begins with a slash."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import stat
import tempfile
import threading
import time
from typing import Any

from zeish_guest import paths
from zeish_guest.sandboxd import contexts
from zeish_guest.sandboxd.calls import Call, hub, on_wake, service
from zeish_guest.sandboxd.processes import defaults
from zeish_guest.workspace import changes, sqlite
from zeish_guest.workspace.offer import PIECE, Offer
from zeish_guest.workspace.record import BARE, JOURNAL, mark
from zeish_guest.workspace.replica import Replica
from zeish_guest.workspace.waiters import waiters

_POLL_SECONDS = 2
"""How often an idle machine looks at the files that are open for writing."""
_RETRY_SECONDS = 30
_BLIND_SECONDS = 120
_starting = threading.Lock()
_offering = threading.Lock()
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
            _started.accept_changes(unsent=True)


@service("workspace.record")
def record(call: Call) -> dict[str, Any]:
    """What this machine has been given. One that has a root keeps it, unless it is to `move`."""
    replica, args = _replica(), call.args
    with replica.lock:
        record = replica.record
        if not record.facts or (args["move"] and replica.root != args["root"]):
            replica.begin(args["root"], args["born"])
        lists = {"gates": list(record.gates), "unsent": list(record.unsent)}
        return {**record.facts, "versions": dict(record.versions), **lists}


@service("workspace.rehearse")
def rehearse(call: Call) -> dict[str, Any]:
    """In a spare: go once through what a first workspace takes, and keep no trace of it."""
    with contextlib.closing(Replica()) as replica, tempfile.TemporaryDirectory(dir="/home") as root:
        replica.record.facts["root"] = root
        with contextlib.closing(changes.Changes(replica.record)) as watched:
            with open(f"{root}/file", "a") as file:
                file.write("\n")
            watched.find()
    return {}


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
        replica.last_found = files
    return {**_offer(replica, [(path, path, now) for path, now in files.items()]), "skipped": skipped}


@service("workspace.results")
def results(call: Call) -> dict[str, Any]:
    """Offer those of `paths` that are plain files, changed or not."""
    replica, files = _replica(), []
    for path in call.args["paths"]:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.lstat(f"{BARE}{replica.root}/{path}")).st_mode):
                files.append((path, path, mark(status)))
    return {**_offer(replica, files), "skipped": {}}


def _offer(replica: Replica, files: list[tuple[str, str, list[int]]]) -> dict[str, Any]:
    with _offering:
        offer = replica.offer = Offer(replica.root, replica.changes.writers)
        for file in files:
            offer.add(*file)
        return offer.listing()


@service("workspace.watch")
def watch(call: Call) -> dict[str, Any]:
    """Answers once `workspace.changes` is worth a call."""
    replica = _replica()
    with replica.lock:
        blind = replica.changes.blind
        files, skipped = ({}, {}) if blind else replica.changes.find(reporting=False)
    if skipped or any(replica.last_found.get(path) != now for path, now in files.items()):
        return {}
    if blind or files:
        # What couldn't go last time may become free with no event, as when a lock is released.
        for _ in range((_BLIND_SECONDS if blind else _RETRY_SECONDS) // _POLL_SECONDS):
            time.sleep(_POLL_SECONDS)
            with replica.lock:
                if call.ended or replica.changes.written():
                    break
        return {}
    while not call.ended:
        replica.changes.wait_for_event(_POLL_SECONDS)
        with replica.lock:
            if not replica.changes.none():
                break
    return {}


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
    files: dict[str, tuple[str, str, list[int]]] = {}
    skipped = {}
    with replica.lock:
        changed = replica.changes.find(reporting=False)[0]
    for top in (paths.resolve(top, cwd, creating=True) for top in tops):
        prefix = BARE if globs and top.startswith(f"{replica.root}/") else ""
        for full, status, why in changes.walk(prefix + top):
            full = full.removeprefix(prefix)
            path, name = full.removeprefix(f"{replica.root}/"), full.removeprefix(f"{base}/")
            if name == full:
                name = "/" + os.path.relpath(full, os.path.dirname(top))
            if globs and path not in changed and not replica.changes.differs(path, status):
                continue
            if why:
                skipped[path] = why
            elif stat.S_ISREG(status.st_mode) and not sqlite.database_of(full):
                files.setdefault(path, (path, name, mark(status)))
    return {**_offer(replica, list(files.values())), "skipped": skipped}


@service("workspace.read")
def read(call: Call) -> None:
    """Send the first `size` bytes of each of `files`, as blobs. Each blob's state is more, end or failed.

    With `exact`, a file that is no longer as it was listed ends with the state changed.
    """
    offer = _replica().offer
    states: list[str] = []
    blobs: list[bytes] = []
    held = 0
    for path, size in call.args["files"]:
        for state, piece in offer.pieces(path, size, exact=bool(call.args.get("exact"))):
            states.append(state)
            blobs.append(piece)
            held += len(piece)
            if held >= PIECE:
                call.send({"states": states}, *blobs)
                states, blobs, held = [], [], 0
    call.send({"states": states}, *blobs)
