"""What a session leaves for the one that restarts it in another process, and how that one goes on from it.

It leaves a snapshot of its machine with no process of the user's, or only the disk if the machine has died,
together with its undo history and why it ended.
"""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass, replace

from zeish_kernel.base.tasks import log
from zeish_kernel.errors import MachineError, SnapshotError, ZeishError
from zeish_kernel.kernel import origins
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.machine import choice, folders
from zeish_kernel.machine.machine import salvage
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Platform, Ref
from zeish_kernel.store.store import Store
from zeish_kernel.workspace import Workspace


@dataclass
class Note:
    history: str
    image: str
    """The `image` setting then. If it has changed, the user wants that image and not the old disk."""
    last_words: str = ""


def ref(key: str) -> Ref:
    return Ref("", "restart", key)


def leave(store: Store, key: str, note: Note) -> None:
    with contextlib.suppress(ZeishError):
        store.set_note(f"restart:{key}", json.dumps(asdict(note)))


def receive(store: Store, key: str) -> tuple[Node | None, Note | None]:
    """Sweep up after dead kernels. Returns the pinned node and the note of this one's predecessor."""
    for folder, record in folders.dead(store.home):
        if key and record and record.heir == key:
            try:
                salvage(store, folder, record, ref(key))
            except ZeishError as error:
                log.warning("The killed kernel's disk couldn't be kept: %s", error)
    if not key:
        return None, None
    text = store.note(f"restart:{key}")
    return names.target(store, ref(key)), Note(**json.loads(text)) if text else None


def forget(store: Store, key: str) -> None:
    with contextlib.suppress(ZeishError):
        names.drop(store, ref(key))
        store.set_note(f"restart:{key}", None)


async def needs_boot(runtime: Runtime, machine: Platform) -> bool:
    """Whether today's settings ask for a machine that this one can't become."""
    today = await choice.platform(runtime)
    return (today.vmm.name, replace(today.hardware, disk=0)) != (
        machine.vmm.name,
        replace(machine.hardware, disk=0),
    )


async def resume(
    runtime: Runtime, workspace: Workspace, node: Node, note: Note | None, key: str, scope: str
) -> Guest | None:
    """A machine with the disk of a pinned node. With None, the user has been told that it must be a fresh one."""
    cause = "The `image` setting has changed"
    if not note or note.image == runtime.settings.image:
        if node.memory and not await needs_boot(runtime, node.manifest.platform):
            try:
                return (await origins.load(runtime, workspace, node, "new", restart_key=key))[0]
            except (MachineError, SnapshotError) as error:
                log.warning("The restarted kernel's machine is booted, since it didn't load. %s", error)
        try:
            return await origins.boot(runtime, workspace, node, restart_key=key)
        except MachineError as error:
            cause = f"The old disk didn't boot ({error.cause})"
    store = runtime.store
    await store.call(names.add, store, Ref(scope, "auto"), node.id)
    await store.call(names.drop, store, ref(key))
    cure = f"`zeish snapshots files {node.id[:8]} FOLDER` gives the old disk's files"
    runtime.notify(f"{cause}. This is a fresh machine: {cure}.")
    return None
