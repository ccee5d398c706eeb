"""All that passes between one kernel's workspace and its machines."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import Callable, Coroutine
from typing import Any

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.tasks import log
from zeish_kernel.errors import GuestError, RequestRefused, ZeishError
from zeish_kernel.settings.sources import user_file
from zeish_kernel.workspace import plan, reports, rewind
from zeish_kernel.workspace.between_cells import BetweenCells
from zeish_kernel.workspace.host_files import HostFiles
from zeish_kernel.workspace.inbound import Inbound
from zeish_kernel.workspace.layout import Layout, within
from zeish_kernel.workspace.lazy_files import LazyFiles
from zeish_kernel.workspace.outbound import Outbound
from zeish_kernel.workspace.parcels import parcels_in
from zeish_kernel.workspace.parties import Guest, User
from zeish_kernel.workspace.reports import Say
from zeish_kernel.workspace.rules import shown
from zeish_kernel.workspace.tree import MOST_ENTRIES

_CLONE_GRACE = 0.1
"""A clone's body gets the guest's CPU first: most never wait for a file."""
_PARTING_SECONDS = 10
"""How long a restore waits for the last files of the machine that it replaces, which may be stuck."""
_MOST_NOTICES = 20


class _Peer:
    def __init__(
        self, inbound: Inbound, take: Callable[[_Peer], Coroutine[Any, Any, None]], *, is_clone: bool
    ) -> None:
        self.inbound = inbound
        self.lazy_files = LazyFiles(inbound)
        self.between_cells = BetweenCells(inbound.machine, lambda: take(self))
        self.is_clone = is_clone
        self.updating = asyncio.Lock()


class FileSync:
    def __init__(self, user: User, layout: Layout, born: int) -> None:
        self._user = user
        self._notify = user.notify
        self._host_files = HostFiles(user, layout)
        self._born = born
        self._peers: dict[Guest, _Peer] = {}
        self._current: _Peer | None = None
        """The session's machine, which is the only one whose files come out unasked."""
        self._cells: set[object] = set()
        self._taking = asyncio.Lock()
        self._said: set[object] = set()
        self._announced = 0
        self._say: Say = user.notify

    @property
    def layout(self) -> Layout:
        return self._host_files.layout

    async def attach(self, machine: Guest, reason: str) -> None:
        if reason != "clone":
            await self._part()
        inbound = Inbound(self._host_files, machine, self._born, move=reason == "new")
        peer = self._peers[machine] = _Peer(inbound, self._take_unasked, is_clone=reason == "clone")
        peer.lazy_files.say = lambda text: self._say(text)
        machine.died.add_done_callback(lambda _: self._forget(machine))
        peer.lazy_files.serve(_CLONE_GRACE if peer.is_clone else 0)
        if not peer.is_clone:
            self._turn_to(peer)
            if reason != "restore":
                machine.tasks.spawn(self._get_ahead(peer))

    def _forget(self, machine: Guest) -> None:
        if (
            self._peers.pop(machine) is self._current
        ):  # after a move that failed, that is the earlier one again
            self._turn_to(self._latest())

    def _latest(self) -> _Peer | None:
        return next((peer for peer in reversed(self._peers.values()) if not peer.is_clone), None)

    async def restored(self, machine: Guest, say: Say) -> None:
        """A machine that was attached for a restore has become the session's."""
        peer = self._peer(machine)
        try:
            if self._host_files.mode == "add":
                self._say = say
                async with self._taking, peer.updating:
                    await rewind.rewind(peer.inbound, say)
        except (ZeishError, OSError) as error:
            say(f"The outputs on the host are not all put back. {shown(str(error))}")
        finally:
            machine.tasks.spawn(self._get_ahead(peer))

    async def _part(self) -> None:
        """What the present machine wrote a moment ago comes out before another takes its place."""
        old = self._current
        self._turn_to(None)
        if old and old.between_cells.due and not old.inbound.machine.died.done():
            try:
                await asyncio.wait_for(self._take_unasked(old), patience(_PARTING_SECONDS))
            except TimeoutError:
                self._notify(
                    "The last files from before the restore didn't come out: %undo and %download get them."
                )

    def _turn_to(self, current: _Peer | None) -> None:
        self._current = current
        for peer in self._peers.values():
            peer.between_cells.allow(peer is current and not self._cells)

    def cell_ended(self, cell: object) -> None:
        self._cells.discard(cell)
        self._turn_to(self._current)

    async def _take_changes(self, peer: _Peer, say: Say, *, in_cell: bool) -> None:
        await peer.inbound.given()
        async with self._taking, peer.updating:
            await Outbound(peer.inbound, say, in_cell=in_cell).changes()
        peer.between_cells.taken()

    async def _take_unasked(self, peer: _Peer) -> None:
        def say(text: str) -> None:
            if len(self._user.notices) < _MOST_NOTICES:
                self._notify(text)

        try:
            await self._take_changes(peer, say, in_cell=False)
        except (ZeishError, OSError) as error:
            peer.between_cells.taken()
            if not peer.inbound.machine.died.done():
                say(f"The files written between cells are not all out yet. {shown(str(error))}")

    def _peer(self, machine: Guest) -> _Peer:
        if machine not in self._peers:
            raise machine.died.result()
        return self._peers[machine]

    async def _get_ahead(self, peer: _Peer) -> None:
        try:
            await self._update(peer, lambda text: self._say(text))
        except ZeishError as error:
            log.info("The first cell will try the workspace again: %s", error)
        await peer.between_cells.watch()

    async def _update(self, peer: _Peer, say: Say) -> None:
        async with peer.updating:
            await self._host_files.refresh()
            await peer.inbound.update(say)

    async def before_cell(self, machine: Guest, cell: object, say: Say) -> None:
        peer, self._say = self._peer(machine), say
        self._cells.add(cell)
        self._turn_to(self._latest())
        peer.lazy_files.cell_began()
        try:
            await self._update(peer, say)
        except GuestError as error:  # the cell still runs, as it may be what frees the guest's disk
            say(f"The workspace is out of date in this cell: {shown(str(error))}")
            return
        if self._announced != self._host_files.generation:
            self._announce(await peer.inbound.given(), first=not self._announced)
            self._announced = self._host_files.generation

    async def complete(self, machine: Guest) -> None:
        await self._peer(machine).lazy_files.fetch_all(wanted=True)

    def _once(self, names: set[str], topic: str, sentence: Callable[[str], str]) -> None:
        if news := {name for name in names if (topic, name) not in self._said}:
            self._said.update((topic, name) for name in news)
            self._notify(sentence(reports.some(news)))

    def _announce(self, given: plan.Given, *, first: bool) -> None:
        host_files = self._host_files
        self._once({host_files.trouble} - {""}, "trouble", lambda _: host_files.trouble)
        self._once(
            host_files.left_out - given.versions.keys(),
            "size",
            lambda names: (
                f"Left out, as the workspace is past the {format_size(host_files.limit)} of `workspace_limit`: "
                f"{names}. Use %upload PATH to get one."
            ),
        )
        self._once(
            set(host_files.own.unlisted),
            "count",
            lambda names: (
                f"Left out, as the workspace has more than {MOST_ENTRIES:,} files: {names}. "
                "List what isn't needed in .zeishignore, or narrow `workspace_root`."
            ),
        )
        self._once(
            host_files.own.stray_links,
            "links",
            lambda names: (
                f"Left out, as each is a link that leads outside the workspace: {names}. "
                f"To read it, add the folder that it leads to to `data_folders` in {user_file()}."
            ),
        )
        newer = {
            entry.source
            for path, entry in host_files.outputs.items()
            if (own := host_files.own.files.get(path))
            and entry.mtime >= own.mtime
            # What this kernel wrote there, its cell has told of.
            and (first or not within(entry.source, host_files.layout.out))
        }
        self._once(
            set(map(host_files.layout.from_notebook, newer)),
            "shadowed",
            lambda names: (
                f"This kernel has the newer {names} in place of your own file: delete that copy to get yours, "
                "or move it over yours to keep it."
            ),
        )

    async def after_cell(self, machine: Guest, say: Say, *, no_files: bool = False) -> None:
        peer = self._peer(machine)
        peer.lazy_files.reconsider()
        try:
            if not peer.is_clone and not no_files:
                await self._take_changes(peer, say, in_cell=True)
        finally:
            peer.lazy_files.cell_ended()

    async def collect(self, clone: Guest, globs: list[str], index: int, say: Say) -> None:
        def tell(text: str) -> None:
            say(f"Clone {index}: {text}")

        async with self._taking:
            outbound = Outbound(self._peer(clone).inbound, tell)
            await outbound.collect(globs, index)
        if not outbound.saved:
            say(
                f"A clone gave no file for --collect {reports.some(globs)}: it takes only what the clone wrote."
            )

    async def written(self, clone: Guest) -> list[str]:
        reply = await clone.call("workspace.changes", {}, limit=64 << 20, seconds=None)
        return [self.layout.from_notebook(parcel.name[:4096]) for parcel in parcels_in(reply.data)[:20]]

    async def upload(self, machine: Guest, path: str, say: Say) -> str:
        peer, host_files = self._peer(machine), self._host_files
        async with peer.updating:
            await host_files.refresh()
            given = await peer.inbound.given()
            paths = self._find(given.root, path)
            for gate in {given.gate_over(path) for path in paths} - {None}:
                await peer.lazy_files.fetch(f"{gate}/")
            files = [file for path in paths if (file := plan.delivery(host_files, given, path, asked=True))]
            arrived = await peer.inbound.upload(files, say)
        sources = {host_files.token(file.path, file.entry) for file in files}
        for key, source in (await peer.inbound.placeholders()).items():
            if source in sources:
                await peer.lazy_files.fetch(key, source)
        arrived -= len(sources & set((await peer.inbound.placeholders()).values()))
        if arrived < len(files):
            raise RequestRefused(
                f"Only {arrived} of {reports.count(len(files))} arrived", "see above for why"
            )
        return f"Uploaded {reports.count(arrived)} ({format_size(sum(file.entry.size for file in files))})."

    def _find(self, root: str, wanted: str) -> list[str]:
        """The paths on offer at or below an absolute one of the guest's, which the magic makes of the user's."""
        host_files = self._host_files
        if host_files.trouble:
            raise RequestRefused(host_files.trouble)
        wanted = posixpath.normpath(wanted)
        if not within(wanted, root):
            raise RequestRefused(
                f"{shown(wanted)} is outside the workspace", "move it in, or widen `workspace_root`"
            )
        path = wanted[len(root) + 1 :]
        # What isn't beside the notebook may have been named from the root.
        for top in (path, path.removeprefix(f"{host_files.layout.folder}/")):
            if found := [
                name for name in host_files.own.files.keys() | host_files.outputs.keys() if within(name, top)
            ]:
                return found
        raise RequestRefused(
            f"The workspace has no file at {shown(path)}",
            "check the name, and note that hidden files, environments, what .zeishignore lists and links "
            "that lead outside never enter",
        )

    async def download(self, machine: Guest, path: str, say: Say) -> str:
        async with self._taking:
            outbound = Outbound(self._peer(machine).inbound, say)
            await outbound.download(path)
        if not (saved := outbound.saved):
            raise RequestRefused(
                "Nothing was downloaded", f"name a plain file, or a folder of them, not {shown(path)}"
            )
        place = posixpath.commonpath([parcel.to for parcel in saved])
        size = format_size(sum(parcel.size for parcel in saved))
        return f"Downloaded {reports.count(len(saved))} ({size}) to {self._host_files.layout.root / place}."

    async def close(self) -> None:
        await self._host_files.close()
