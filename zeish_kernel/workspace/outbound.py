"""Takes a machine's files out. Every name, size and byte here is a hostile guest's word."""

from __future__ import annotations

import asyncio
import errno
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from zeish_kernel.base.fields import Answer
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.tasks import log, to_the_end
from zeish_kernel.errors import GuestError
from zeish_kernel.workspace import beneath, reports, rules
from zeish_kernel.workspace.allowance import Allowance
from zeish_kernel.workspace.inbound import Inbound, Step
from zeish_kernel.workspace.layout import DOWNLOADS, Layout, parent
from zeish_kernel.workspace.parcels import Parcel, parcels_in
from zeish_kernel.workspace.placing import JOURNALS, Placing
from zeish_kernel.workspace.plan import Versions
from zeish_kernel.workspace.reports import Meter, Say

_BATCH = 200
_REASONS = {
    "hidden": "hidden",
    "special": "not a plain file",
    "environment": "an environment",
}
_MOST_NOTED = 10_000


class Outbound:
    """One transfer out. Only one may run at a time for a kernel, or they would each spend the quota."""

    def __init__(self, inbound: Inbound, say: Say, *, in_cell: bool = True, rewinding: bool = False) -> None:
        """Unless it is `in_cell`, its words are read later, so it says nothing that passes."""
        self._in_cell = in_cell
        self._inbound, self._host_files = inbound, inbound.host_files
        self._placing = Placing(inbound, say, rewinding=rewinding)
        self.set_aside = self._placing.set_aside
        self._say = say
        self._skipped: dict[str, str] = {}
        self._open: set[str] = set()
        self._busy: set[str] = set()
        self.saved: list[Parcel] = []

    @property
    def _layout(self) -> Layout:
        return self._host_files.layout

    async def _ask(self, service: str, args: dict[str, Any]) -> dict[str, Any]:
        reply = (await self._inbound.machine.call(service, args, limit=64 << 20, seconds=None)).data
        skipped = Answer(reply).table("skipped").items()
        reasons = {path: _REASONS.get(why, _REASONS["special"]) for path, why in skipped}
        reports.by_reason(self._say, "Not copied out", reasons)
        return reply

    async def _list(self, service: str, args: dict[str, Any]) -> list[Parcel]:
        # The guest names what it leaves out only once, so a transfer that yields to a cell must still say it.
        reply = await asyncio.shield(self._ask(service, args))
        parcels = parcels_in(reply)
        each = Answer(reply).each
        self._open, self._busy, databases = (set(each(name, str)) for name in ("open", "busy", "databases"))
        for parcel in parcels:
            parcel.is_database = parcel.path in databases
        if parcels:
            await self._host_files.refresh()
        return parcels

    async def changes(self) -> None:
        """What has been written in the workspace since the last time."""
        parcels = await self._list("workspace.changes", {})
        await self._route_home(parcels, in_place=self._host_files.mode != "copy")
        await self._take(parcels)

    async def results(self, paths: list[str]) -> None:
        """These files of the workspace, whether or not they have changed."""
        asked = set(paths)
        parcels = [p for p in await self._list("workspace.results", {"paths": paths}) if p.name in asked]
        await self._route_home(parcels, in_place=True)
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
            # A database that comes with its journal is whole only beside it.
            paired = {p.name.rpartition("-")[0] for p in parcels if p.name.endswith(JOURNALS)}
            for parcel in parcels:
                parcel.heard = given.versions.get(parcel.name, Versions())
                if why := rules.objection(parcel.name):
                    self._skipped[parcel.path] = why
                else:
                    self._placing.route(parcel, parcel.heard, in_place=in_place and parcel.name not in paired)

        if parcels:
            given = await self._inbound.given()
            await asyncio.to_thread(route)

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
                elif allowance.take(
                    parcel.to + ("" if self._placing.replaces(parcel) else "\0beside"), parcel.size
                ):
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
        placed = {parcel.name for parcel in self.saved} - self.set_aside.keys()
        # A file that changes by itself is told of once.
        ongoing = {parcel.name for parcel in self.saved if not self._in_cell or parcel.path in self._open}
        news = self._unheard("diverted", ongoing & self._placing.diverted.keys())
        self._placing.report(placed - ongoing | placed.intersection(news))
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
        return reports.some(self._unheard(topic, paths))

    def _unheard(self, topic: str, paths: set[str]) -> list[str]:
        noted = self._inbound.noted
        news = [path for path in paths if (topic, path) not in noted]
        noted.update((topic, path) for path in news[: max(0, _MOST_NOTED - len(noted))] if len(path) <= 4096)
        return news

    async def _pieces(self, parcels: list[Parcel]) -> AsyncIterator[tuple[object, bytes]]:
        with self._inbound.machine.open("workspace.read", 4 << 20) as channel:
            await channel.send({"files": [[parcel.path, parcel.size] for parcel in parcels], "exact": True})
            async for data, blobs in channel:
                for piece in zip(Answer(data).each("states", object), blobs, strict=False):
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
        self._placing.publish(draft, parcel)
        self.saved.append(parcel)
