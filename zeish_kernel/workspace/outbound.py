"""Takes a machine's files out. Every name, size and byte here is a hostile guest's word."""

from __future__ import annotations

import asyncio
import errno
import itertools
import os
import stat
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.tasks import log, to_the_end
from zeish_kernel.errors import GuestError
from zeish_kernel.workspace import beneath, reports, rules
from zeish_kernel.workspace.host_files import HostFiles
from zeish_kernel.workspace.inbound import Inbound, Step, table
from zeish_kernel.workspace.layout import DOWNLOADS, join, parent
from zeish_kernel.workspace.ledger import Written
from zeish_kernel.workspace.plan import Versions
from zeish_kernel.workspace.reports import Meter, Say
from zeish_kernel.workspace.tree import MOST_ENTRIES, version_of

_BLOCK = 4096
"""The least that a file or a folder is charged, so that empty ones spend the quota too."""
_BATCH = 200
_REASONS = {
    "hidden": "hidden",
    "special": "not a plain file",
    "environment": "an environment",
}
_JOURNALS = ("-wal", "-journal")
_MOST_NOTED = 10_000


@dataclass
class Parcel:
    """A file that the guest offers."""

    path: str
    """What the guest reads it by."""
    name: str
    mark: list[int]
    to: str = ""
    """Its path from the root, on the host."""
    heard: Versions | None = None
    """Set for a file of the workspace, whose arrival the guest is to record."""
    is_database: bool = False
    """It is SQLite's, and needs no journal."""

    @property
    def size(self) -> int:
        return self.mark[0]


def _parcels(reply: dict[str, Any]) -> list[Parcel]:
    rows = reply.get("files")
    parcels = []
    for row in rows if isinstance(rows, list) else [None]:
        match row:
            case [str(path), str(name), [int(size), int(mtime), int(inode)]] if 0 <= size < 1 << 62:
                parcels.append(Parcel(path, name, [size, mtime, inode]))
            case _:
                raise GuestError("The guest's list of files makes no sense", cure="restart the kernel")
    return parcels


def _paths(reply: dict[str, Any], name: str) -> set[str]:
    """A guest from an earlier release gives no such list."""
    listed = reply.get(name)
    return {path for path in listed if isinstance(path, str)} if isinstance(listed, list) else set()


class Allowance:
    """What is left of the quota. It covers the output folder, and what was written in place."""

    def __init__(self, host_files: HostFiles) -> None:
        self._host_files = host_files
        entries = [host_files.own.files.get(source) for source in host_files.ledger.written]
        in_place = [
            entry for entry in entries if entry and host_files.ledger.find(entry.source, entry.version)
        ]
        self._charged = {
            entry.source: max(entry.size, _BLOCK) for entry in (*host_files.out.files.values(), *in_place)
        }
        self._charged |= {join(host_files.layout.out, folder): _BLOCK for folder in host_files.out.folders}
        for entry in in_place:
            self._charged |= dict.fromkeys(self._new_folders(entry.source), _BLOCK)
        self._left = host_files.quota - sum(self._charged.values())

    def _new_folders(self, path: str) -> Iterator[str]:
        while (path := parent(path)) and path not in self._charged:
            yield path

    def take(self, path: str, size: int) -> bool:
        charges = {path: max(size, _BLOCK)} | dict.fromkeys(self._new_folders(path), _BLOCK)
        cost = sum(charges.values()) - self._charged.get(path, 0)
        if cost > max(self._left, 0) or (
            path not in self._charged and len(self._charged) >= MOST_ENTRIES // 2
        ):
            return False
        self._left -= cost
        self._charged |= charges
        return True


class Outbound:
    """One transfer out. Only one may run at a time for a kernel, or they would each spend the quota."""

    def __init__(self, inbound: Inbound, say: Say, *, in_cell: bool = True) -> None:
        """Unless it is `in_cell`, its words are read later, so it says nothing that passes."""
        self._in_cell = in_cell
        self._inbound, self._host_files, self._layout = inbound, inbound.host_files, inbound.host_files.layout
        self._say = say
        self._skipped: dict[str, str] = {}
        self._both_changed: list[str] = []
        self._open: set[str] = set()
        self._busy: set[str] = set()
        self.saved: list[Parcel] = []

    async def _ask(self, service: str, args: dict[str, Any]) -> dict[str, Any]:
        reply = (await self._inbound.machine.call(service, args, limit=64 << 20, seconds=None)).data
        skipped = table(reply, "skipped").items()
        reasons = {path: _REASONS.get(why, _REASONS["special"]) for path, why in skipped}
        reports.by_reason(self._say, "Not copied out", reasons)
        return reply

    async def _list(self, service: str, args: dict[str, Any]) -> list[Parcel]:
        # The guest names what it leaves out only once, so a transfer that yields to a cell must still say it.
        reply = await asyncio.shield(self._ask(service, args))
        parcels = _parcels(reply)
        self._open, self._busy, databases = (_paths(reply, name) for name in ("open", "busy", "databases"))
        for parcel in parcels:
            parcel.is_database = parcel.path in databases
        if parcels:
            await self._host_files.refresh()
        return parcels

    async def changes(self) -> None:
        """What has been written in the workspace since the last time."""
        parcels = await self._list("workspace.changes", {})
        await self._route_home(parcels, in_place=self._host_files.in_place)
        await self._take(parcels)

    async def download(self, path: str) -> None:
        parcels = await self._list("workspace.find", {"path": path})
        await self._route_home([p for p in parcels if not p.name.startswith("/")], in_place=False)
        for parcel in parcels:
            if parcel.name.startswith("/"):
                self._route(parcel, parcel.name[1:], DOWNLOADS)
        await self._take(parcels)

    async def collect(self, globs: list[str], index: int) -> None:
        parcels = await self._list("workspace.find", {"globs": globs})
        for parcel in parcels:
            self._route(parcel, parcel.name.removeprefix("/"), f"fork-{index}")
        await self._take(parcels)

    def _route(self, parcel: Parcel, name: str, folder: str) -> None:
        if why := rules.objection(name):
            self._skipped[parcel.path] = why
        else:
            parcel.to = f"{self._layout.out}/{folder}/{name}"

    async def _route_home(self, parcels: list[Parcel], *, in_place: bool) -> None:
        def route() -> None:
            for parcel in parcels:
                parcel.heard = given.versions.get(parcel.name, Versions())
                if why := rules.objection(parcel.name):
                    self._skipped[parcel.path] = why
                elif in_place and self._fits_in_place(parcel.name, parcel.heard):
                    parcel.to = parcel.name
                else:
                    parcel.to = f"{self._layout.out}/{self._layout.output_of(parcel.name)}"

        if parcels:
            given = await self._inbound.given()
            await asyncio.to_thread(route)

    def _fits_in_place(self, path: str, heard: Versions) -> bool:
        if not rules.is_data(path) or not self._host_files.admits(path):
            return False
        try:
            status = beneath.status(self._layout.root, path)
        except OSError:
            return False
        if status and not (stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IWUSR):
            return False
        if not self._may_replace(path, status, heard.own) or self._has_users_journal(path):
            self._both_changed.append(path)
            return False
        return True

    def _may_replace(self, path: str, status: os.stat_result | None, heard: str) -> bool:
        """Whether all that would be lost is a version that the guest has seen, or one that a guest wrote."""
        return (
            not status
            or version_of(status) == heard
            or bool(self._host_files.ledger.find(path, version_of(status)))
        )

    def _has_users_journal(self, path: str) -> bool:
        """Such a database has changes on the host, and SQLite would apply them to any file of its name."""
        for journal in (path + suffix for suffix in _JOURNALS):
            with suppress(OSError):
                status = beneath.status(self._layout.root, journal)
                if (
                    status
                    and status.st_size
                    and not self._host_files.ledger.find(journal, version_of(status))
                ):
                    return True
        return False

    def _replaces(self, parcel: Parcel) -> bool:
        """Otherwise it will lie beside the user's version, whose room it doesn't get."""
        old, heard = self._host_files.source(parcel.to), parcel.heard
        if not old or heard is None:
            return True
        if parcel.is_database and self._has_users_journal(parcel.to):
            return False
        return old.version in heard or bool(self._host_files.ledger.find(parcel.to, old.version))

    async def _take(self, parcels: list[Parcel]) -> None:
        accepted = []
        if routed := [parcel for parcel in parcels if parcel.to]:
            allowance = await asyncio.to_thread(Allowance, self._host_files)
            full = (
                f"past the {format_size(self._host_files.quota)} of `workspace_quota`: "
                f"raise that or clear {self._layout.out}/, and use %download"
            )
            places = set()
            for parcel in sorted(routed, key=lambda parcel: parcel.size):
                if parcel.to in places:
                    self._skipped[parcel.path] = "another file has its name"
                elif allowance.take(parcel.to + ("" if self._replaces(parcel) else "\0beside"), parcel.size):
                    accepted.append(parcel)
                    places.add(parcel.to)
                else:
                    self._skipped[parcel.path] = full
        total = sum(parcel.size for parcel in accepted)
        meter = Meter(self._say if self._in_cell else log.debug, "Copying files out", total)
        try:
            for at in range(0, len(accepted), _BATCH):
                await self._receive(accepted[at : at + _BATCH], meter)
            if passed := [p.path for p in parcels if p.heard is not None and p.path in self._skipped]:
                await self._inbound.apply([{"op": "dismiss", "path": path} for path in passed])
        finally:
            self._report()

    def _report(self) -> None:
        reports.by_reason(self._say, "Not copied out", self._skipped)
        if both := {parcel.name for parcel in self.saved}.intersection(self._both_changed):
            self._say(
                f"Changed both here and on the host: {reports.some(both)}. "
                f"The host's version stays, and this kernel's is in {self._layout.out}/."
            )
        saved = {parcel.path for parcel in self.saved}
        self._inbound.noted -= {("busy", path) for path in saved}
        if names := self._news("open", self._open & saved):
            self._say(
                f"Still open in the kernel, so the copy may be unfinished: {names}. "
                "Each change comes out, and closing the file makes it whole."
            )
        if self._in_cell and (names := self._news("busy", self._busy)):
            self._say(
                f"Still open and being written, so not copied out yet: {names}. "
                "The host has the last whole version, if any, until the writing or the transaction ends."
            )

    def _news(self, topic: str, paths: set[str]) -> str:
        noted = self._inbound.noted
        news = [path for path in paths if (topic, path) not in noted]
        noted.update((topic, path) for path in news[: max(0, _MOST_NOTED - len(noted))] if len(path) <= 4096)
        return reports.some(news)

    async def _pieces(self, parcels: list[Parcel]) -> AsyncIterator[tuple[object, bytes]]:
        with self._inbound.machine.open("workspace.read", 4 << 20) as channel:
            await channel.send({"files": [[parcel.path, parcel.size] for parcel in parcels], "exact": True})
            async for data, blobs in channel:
                states = data.get("states")
                for piece in zip(states if isinstance(states, list) else [], blobs, strict=False):
                    yield piece

    async def _receive(self, parcels: list[Parcel], meter: Meter) -> None:
        steps: list[Step] = []
        try:
            async with aclosing(self._pieces(parcels)) as pieces:  # type: ignore[type-var]
                for parcel in parcels:
                    if await self._save(parcel, pieces, meter) and parcel.heard is not None:
                        facts = {"mark": parcel.mark, "version": str(parcel.heard)}
                        steps.append({"op": "taken", "path": parcel.name, **facts})
        finally:
            if steps:
                await self._inbound.apply(steps)

    async def _save(self, parcel: Parcel, pieces: AsyncIterator[tuple[object, bytes]], meter: Meter) -> bool:
        draft, state, left = None, "more", parcel.size
        try:
            try:
                draft = beneath.Draft(self._layout.root, parent(parcel.to))
            except OSError as error:
                self._fail(parcel, error)
            while state == "more":
                word, piece = await anext(pieces, (None, b""))
                state, left = str(word), left - len(piece)
                if (
                    left < 0
                    or state not in ("more", "end", "failed", "changed")
                    or (state == "more" and not piece)
                ):
                    raise GuestError(
                        "The guest sent something else than the file it offered", cure="restart the kernel"
                    )
                meter.add(len(piece))
                if state == "failed":
                    self._skipped[parcel.path] = "it couldn't be read"
                elif state == "changed":
                    self._busy.add(parcel.path)
                    return False
                if draft and parcel.path not in self._skipped:
                    try:
                        await to_the_end(asyncio.to_thread(self._write, draft, parcel, piece, state == "end"))
                    except OSError as error:
                        self._fail(parcel, error)
        finally:
            if draft:
                draft.close()
        return parcel.path not in self._skipped

    def _fail(self, parcel: Parcel, error: OSError) -> None:
        blocked = error.errno in (errno.ENOTDIR, errno.ELOOP)
        cause = "a link or a file is in the way" if blocked else error.strerror
        self._skipped[parcel.path] = f"{cause} on the host: mend that, and use %download"

    def _write(self, draft: beneath.Draft, parcel: Parcel, piece: bytes, last: bool) -> None:
        draft.file.write(piece)
        if not last:
            return
        name, heard, in_place = os.path.basename(parcel.to), parcel.heard, parcel.to == parcel.name
        old = draft.occupant(name)
        seen = (heard.own if in_place else heard.out) if heard is not None else ""
        # A collected or downloaded file replaces the last of its name, as the guest never hears of either.
        if heard is not None and not (
            self._may_replace(parcel.to, old, seen) and self._clear_journals(draft, parcel)
        ):
            self._publish_beside(draft, parcel, seen)
        elif heard is not None:
            earlier = old and self._host_files.ledger.find(parcel.to, version_of(old))
            created = not in_place or not old or bool(earlier and earlier.created)
            version = version_of(draft.publish(name))
            self._host_files.ledger.note(parcel.to, Written(version, created))
            parcel.heard = heard._replace(own=version) if in_place else heard._replace(out=version)
        else:
            draft.publish(name)
        self.saved.append(parcel)

    def _clear_journals(self, draft: beneath.Draft, parcel: Parcel) -> bool:
        """Remove those that a guest left for an earlier version of a database. False if one is the user's."""
        if not parcel.is_database:
            return True
        if self._has_users_journal(parcel.to):
            return False
        for journal in (parcel.to + suffix for suffix in (*_JOURNALS, "-shm")):
            status = draft.occupant(name := os.path.basename(journal))
            if status and self._host_files.ledger.find(journal, version_of(status)):
                draft.remove(name)
        return True

    def _publish_beside(self, draft: beneath.Draft, parcel: Parcel, seen: str) -> None:
        """A file that keeps changing replaces its own last copy, if the user has left that alone."""
        name, version = self._inbound.beside.get((parcel.to, seen), ("", ""))
        if not (name and (last := draft.occupant(name)) and version_of(last) == version):
            stem, suffix = os.path.splitext(os.path.basename(parcel.to))
            names = (f"{stem}.guest-{number}{suffix}" for number in itertools.count(1))
            name = next(name for name in names if not draft.occupant(name))
            self._say(
                f"{rules.shown(parcel.to)} changed on the host too: this kernel's is {rules.shown(name)}."
            )
        self._inbound.beside[parcel.to, seen] = name, version_of(draft.publish(name))
