"""What a kernel leaves for the one that restarts it: its disk, its undo history, and why it ended."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass

from zeish_kernel.base.tasks import log
from zeish_kernel.errors import ZeishError
from zeish_kernel.machine import folders
from zeish_kernel.machine.machine import salvage
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store


@dataclass
class Note:
    history: str
    image: str
    """The `image` setting then. If it has changed, the user wants that image and not the old disk."""
    last_words: str = ""


def disk_ref(key: str) -> Ref:
    return Ref("", "restart", key)


def leave(store: Store, key: str, note: Note) -> None:
    with contextlib.suppress(ZeishError):
        store.set_note(f"restart:{key}", json.dumps(asdict(note)))


def receive(store: Store, key: str) -> tuple[Node | None, Note | None]:
    """Sweep up after dead kernels. Returns the pinned disk and the note of this one's predecessor."""
    for folder, record in folders.dead(store.home):
        if key and record and record.heir == key:
            try:
                salvage(store, folder, record, disk_ref(key))
            except ZeishError as error:
                log.warning("The killed kernel's disk couldn't be kept: %s", error)
    if not key:
        return None, None
    text = store.note(f"restart:{key}")
    return names.target(store, disk_ref(key)), Note(**json.loads(text)) if text else None


def forget(store: Store, key: str) -> None:
    with contextlib.suppress(ZeishError):
        names.drop(store, disk_ref(key))
        store.set_note(f"restart:{key}", None)
