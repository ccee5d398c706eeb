"""Paused sandboxes. Each is a held snapshot and a small record, so it outlives the process that paused it.

Both stay while the sandbox runs again, until its next pause or its kill. Replacing the record is the one step
that changes which snapshot is the sandbox's, and whose the sandbox is.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from zeish_kernel.api.exceptions import SandboxException, SandboxNotFoundException
from zeish_kernel.api.operations import adapter
from zeish_kernel.api.records import LogEntry, SandboxInfo, SandboxState
from zeish_kernel.base.files import fsync
from zeish_kernel.base.locks import is_held, try_lock
from zeish_kernel.base.tasks import log
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.store import names
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store

FORMAT = 1
PREFIX = "paused:"


@dataclass
class Paused:
    info: SandboxInfo
    origin: Origin
    format: int = FORMAT
    paused_at: datetime | None = None
    second_ref: bool = False
    """Pauses use two references in turn, so that the last snapshot stays until the next is on the disk."""
    holder: str = ""
    """The store's name for a process. While that lives, the sandbox is no other's."""
    woken: bool = False
    """It has run since this pause."""
    keeps_memory: bool = True
    seconds_left: float | None = None
    """Of its `timeout`, or 0 with none, if nobody asked for this pause. The next server then wakes it."""
    log: list[LogEntry] = field(default_factory=list)

    @property
    def ref(self) -> Ref:
        return Ref(self.origin.scope, "held", PREFIX + self.info.sandbox_id + ":2" * self.second_ref)

    @property
    def other_ref(self) -> Ref:
        return replace(self, second_ref=not self.second_ref).ref


class PausedSandboxes:
    """The methods that change a record wait for the disk, so an event loop calls them through `Store.call`."""

    def __init__(self, store: Store, realm: str) -> None:
        self._store = store
        self._taking: set[str] = set()
        self._folder = store.home.folder("paused", realm)

    def _path(self, sandbox_id: str) -> Path:
        return self._folder / f"{sandbox_id}.json"

    def _read(self, sandbox_id: str) -> Paused | None:
        if not re.fullmatch(r"[0-9a-f]{1,64}", sandbox_id):
            return None
        path = self._path(sandbox_id)
        try:
            written, data = path.stat().st_mtime, json.loads(path.read_bytes())
            if data["format"] != FORMAT:
                raise SandboxException(
                    f"A newer zeish-kernel paused sandbox {sandbox_id}", "upgrade this one"
                )
            paused: Paused = adapter(Paused).validate_python(data)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise SandboxNotFoundException(
                f"The record of paused sandbox {sandbox_id} is damaged",
                "find its snapshot with `zeish snapshots` on its host, and create a sandbox from that id there",
            ) from None
        paused.paused_at = paused.paused_at or datetime.fromtimestamp(written, UTC)
        return paused

    def get(self, sandbox_id: str) -> Paused | None:
        """One that this process may wake. It raises for one that is another's."""
        if not (paused := self._read(sandbox_id)):
            return None
        if paused.holder == self._store.owner:
            return None if paused.woken and sandbox_id not in self._taking else paused
        if paused.holder and is_held(self._store.owners / paused.holder):
            raise SandboxNotFoundException(
                f"Sandbox {sandbox_id} is running in another program", "use it there, or pause it there first"
            )
        if paused.woken:
            paused.info.went_back_to = paused.paused_at
        return paused

    def ids(self) -> list[str]:
        """Of all that have a record, whoever holds them."""
        return [path.stem for path in self._folder.glob("*.json")]

    def all(self) -> list[Paused]:
        """Without their logs. There may be many, so an event loop calls it on a thread."""
        found = []
        for sandbox_id in self.ids():
            with contextlib.suppress(SandboxNotFoundException):
                if paused := self.get(sandbox_id):
                    found.append(replace(paused, log=[]))
        return found

    @contextlib.contextmanager
    def taking(self, sandbox_id: str) -> Iterator[Paused]:
        """Its record as it is now. Until the block ends it counts as paused, and no other process can take it."""
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(self._path(sandbox_id).open("rb"))
            except FileNotFoundError:
                file = None
            is_ours = file and try_lock(file.fileno()) and os.fstat(file.fileno()).st_nlink
            if not (is_ours and (paused := self.get(sandbox_id))):
                raise SandboxException(f"Another program has taken sandbox {sandbox_id}", "use it there")
            self._taking.add(sandbox_id)
            stack.callback(self._taking.discard, sandbox_id)
            yield paused

    def draft(self, info: SandboxInfo, origin: Origin, last: Paused | None) -> Paused:
        """The record for a pause that begins now."""
        return Paused(
            replace(info, state=SandboxState.PAUSED, end_at=None, went_back_to=None),
            origin,
            paused_at=datetime.now(UTC),
            second_ref=bool(last and not last.second_ref),
        )

    def sync_snapshots(self) -> None:
        with self._writing():
            self._store.sync()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._store.needing_room():
                yield
        except OSError as error:
            raise SandboxException(
                f"The sandbox can't be written to the disk ({error.strerror})",
                "check the disk that holds ZEISH_HOME, and try again",
            ) from None

    def put(self, paused: Paused) -> None:
        """Put a record on the disk, and let go of any other snapshot. A failure leaves the last record.

        Both are done under the record's lock, since whoever takes it next may use the other reference.
        """
        draft, path = self._store.scratch(), self._path(paused.info.sandbox_id)
        way_back = self._store.scratch()
        try:
            with self._writing(), draft.open("wb") as file:
                try_lock(file.fileno())
                stored = replace(paused, origin=paused.origin.without_values())
                file.write(adapter(Paused).dump_json(stored, fallback=str))
                file.flush()
                os.fsync(file.fileno())
                with contextlib.suppress(FileNotFoundError):
                    os.link(path, way_back)
                draft.replace(path)
                try:
                    for folder in (self._folder, *self._folder.parents[:2]):  # they may be new too
                        fsync(folder)
                except OSError:
                    way_back.replace(path) if way_back.exists() else path.unlink()
                    raise
                try:
                    names.drop(self._store, paused.other_ref)
                except Exception as error:  # it only takes space, until the next wake or the kill
                    log.warning("The snapshot of an earlier pause wasn't removed: %s", error)
        finally:
            draft.unlink(missing_ok=True)
            way_back.unlink(missing_ok=True)

    def mark_woken(self, paused: Paused) -> Paused:
        """Make it this process's, inside `taking`."""
        woken = replace(paused, info=replace(paused.info), holder=self._store.owner, woken=True)
        self.put(woken)
        return woken

    def remove(self, paused: Paused) -> None:
        self._path(paused.info.sandbox_id).unlink(missing_ok=True)
        fsync(self._folder)
        for ref in (paused.ref, paused.other_ref):
            names.drop(self._store, ref)
