"""What a session leaves for the one that restarts it in another process, and how that one goes on from it.

It leaves a snapshot of its machine with no process of the user's, or only the disk if the machine has died,
together with a note: its undo history, and why it ended. In case it is killed, a running session keeps that note
in its machine's folder. Whoever sweeps up the folder puts the disk and the note in the store.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from zeish_kernel.base.locks import abandoned, locked
from zeish_kernel.base.stamps import boot_id
from zeish_kernel.base.tasks import as_error, log
from zeish_kernel.errors import MachineError, SnapshotDamaged, SnapshotError, SnapshotNotFound, ZeishError
from zeish_kernel.kernel import origins, unsent
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.history import History
from zeish_kernel.machine import choice, folders
from zeish_kernel.machine.machine import Machine
from zeish_kernel.machine.salvage import salvage
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names
from zeish_kernel.store.rebuild import set_aside
from zeish_kernel.store.records import Node, Platform, Ref
from zeish_kernel.store.store import Store
from zeish_kernel.vmm import driver
from zeish_kernel.workspace import Workspace

_NOTE_FILE = "restart-"
_KILLED = "Its process had been killed, so what it wrote in its last seconds may be missing from its disk."


@dataclass
class Note:
    history: str
    image: str | None
    """The `image` setting then. If it has changed, the user wants that image and not the old disk."""
    last_words: str = ""
    files_due: bool = False
    """A restore had replaced the machine, but not yet taken the host back."""
    scope: str = ""
    """The notebook's, if it has a workspace that the disk may have files for."""

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str | bytes) -> Note | None:
        try:
            note = cls(**json.loads(text))
            History.loads(note.history)
        except (ValueError, TypeError, KeyError):
            return None
        return note


class LiveNote:
    """A running session's note. Its file also marks the one machine whose disk is the session's."""

    def __init__(self, key: str, image: str) -> None:
        """A session with no key is never restarted, and keeps none."""
        self._key = key
        self._image = image
        self._path: Path | None = None
        self._text = ""
        self.files_due = False
        self.scope = ""

    def of(self, history: History, last_words: str = "") -> Note:
        return Note(history.dumps(), self._image, last_words, self.files_due, self.scope)

    def move_to(self, machine: Machine) -> None:
        """One rename, so that it needs no room, and a kill finds exactly one machine marked."""
        if not self._key:
            return
        old, self._path = self._path, machine.folder.parent / f"{_NOTE_FILE}{self._key}"
        try:
            if old:
                old.rename(self._path)
            else:
                self._path.touch(0o600)
        except OSError as error:
            self._text = ""
            log.warning("The machine isn't marked for a restart until its next step. %s", error)

    def vacate(self) -> None:
        """Its machine is about to go, with no other in its place."""
        self._path, self._text = None, ""

    def write(self, history: History) -> None:
        if not self._path or (text := self.of(history).dumps()) == self._text:
            return
        self._text = ""
        try:
            (draft := self._path.with_name("note.new")).write_text(text)
            with _freed_later(self._path):
                draft.replace(self._path)
            self._text = text
        except OSError:
            # With no history %undo refuses. With an old one it would go to the wrong state.
            with contextlib.suppress(OSError):
                os.truncate(self._path, 0)


@contextlib.contextmanager
def _freed_later(path: Path) -> Iterator[None]:
    """Around a file's replacement. To free its blocks may wait for the disk, which a snapshot's fsync keeps busy."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):
            stack.callback(threading.Thread(target=os.close, args=[os.open(path, os.O_PATH)]).start)
        yield


def ref(key: str) -> Ref:
    return Ref("", "restart", key)


def leave(store: Store, key: str, note: Note) -> None:
    with contextlib.suppress(ZeishError):
        store.set_note(f"restart:{key}", note.dumps())


def sweep(store: Store, key: str = "") -> int:
    """Delete dead machines' folders, and return how many. Those of killed sessions are handed over first.

    A folder stays if its disk can't be stored yet. If that is the disk of the session with `key`, this raises.
    """
    swept = 0
    # One at a time, so that a session never starts while another process is storing its disk.
    with locked(store.folder / "sweep.lock"):
        for folder in abandoned(folders.parent(store.home)):
            record, notes = folders.Record.read(folder), list(folder.glob(f"{_NOTE_FILE}*"))
            owner = notes[0].name.removeprefix(_NOTE_FILE) if notes else record and record.heir
            try:
                folders.release(folder)
                if owner and (not record or record.boot in ("", boot_id())):
                    _hand_over(store, folder, record, owner, notes[0].read_bytes() if notes else b"")
            except (ZeishError, OSError) as failure:
                error = as_error(failure)
                if key and owner == key:
                    cause = f"The last kernel's disk is safe, but can't be used yet. {error.cause}"
                    raise type(error)(cause, error.cure) from failure
                log.warning("A dead machine's folder %s is left for now. %s", folder, error)
            else:
                folders.delete(store.home, folder)
                swept += 1
    return swept


def _hand_over(store: Store, folder: Path, record: folders.Record | None, key: str, text: bytes) -> None:
    note = Note.loads(text) or Note(History().dumps(), None)
    try:
        if not record:
            raise SnapshotDamaged("Its machine's record is damaged.")
        salvage(store, folder, record, ref(key))
        note.last_words = _KILLED
        if note.scope:
            unsent.keep(store, note.scope, ref(key))
    except (SnapshotDamaged, SnapshotNotFound, FileNotFoundError) as error:
        names.drop(store, ref(key))
        for name in (driver.IMAGE, driver.MEMORY):
            (folder / folders.WORK / name).unlink(missing_ok=True)
        cause = error.cause if isinstance(error, ZeishError) else error
        aside = set_aside(store, [folder])
        note.last_words = f"{cause}, so this is a fresh machine. What is left of the old disk is in {aside}."
    store.set_note(f"restart:{key}", note.dumps())


def receive(store: Store, key: str) -> tuple[Node | None, Note | None]:
    """Sweep up after dead kernels. Returns the pinned node and the note of this one's predecessor."""
    sweep(store, key)
    if not key:
        return None, None
    note = Note.loads(store.note(f"restart:{key}") or "")
    return names.target(store, ref(key)), note


def forget(store: Store, key: str) -> None:
    with contextlib.suppress(ZeishError):
        names.drop(store, ref(key))
        store.set_note(f"restart:{key}", None)


async def can_run_on(runtime: Runtime, machine: Machine) -> bool:
    """Whether a restart may keep its Linux."""
    return machine.sandboxd.is_current and not await _needs_boot(runtime, machine.platform)


async def _needs_boot(runtime: Runtime, machine: Platform) -> bool:
    """Whether today's settings ask for a machine that this one can't become."""
    today = await choice.platform(runtime)
    return (today.vmm.name, today.vmm.cpu, replace(today.hardware, disk=0)) != (
        machine.vmm.name,
        machine.vmm.cpu,
        replace(machine.hardware, disk=0),
    )


async def resume(
    runtime: Runtime, workspace: Workspace, node: Node, note: Note | None, scope: str
) -> Guest | None:
    """A machine with the disk of a pinned node. With None, the user has been told that it must be a fresh one."""
    cause = "The `image` setting has changed"
    if not note or note.image in (None, runtime.settings.image):
        reason = "restore" if note and note.files_due else "new"
        is_wound_down = node.memory and note and not note.last_words  # a sleeper's still has its processes
        if is_wound_down and not await _needs_boot(runtime, node.manifest.platform):
            try:
                return await origins.load(runtime, workspace, node, reason)
            except (MachineError, SnapshotError) as error:
                log.warning("The restarted kernel's machine is booted, since it didn't load. %s", error)
        try:
            return await origins.boot(runtime, workspace, node, reason)
        except (MachineError, SnapshotDamaged) as error:
            cause = f"The old disk didn't boot ({error.cause})"
    store = runtime.store
    await store.call(names.add, store, Ref(scope, "kept", f"old-disk-{node.id[:8]}"), node.id)
    cure = f"`zeish snapshots files {node.id[:8]} FOLDER` gives the old disk's files"
    runtime.notify(f"{cause}. This is a fresh machine: {cure}.")
    return None
