"""One round with one machine: its changes go out, and then the host's go in."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from zeish_guest.workspace.tree import parent
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.settings.sources import user_file
from zeish_kernel.workspace import earlier, inbound, released, reports, review, rewind
from zeish_kernel.workspace.entries import version_of
from zeish_kernel.workspace.host_tree import Landed
from zeish_kernel.workspace.layout import BRANCH, EARLIER
from zeish_kernel.workspace.outbound import Outbound
from zeish_kernel.workspace.parties import Say
from zeish_kernel.workspace.peer import STALE, Overtaken, Peer
from zeish_kernel.workspace.project import MOST_ENTRIES, Project
from zeish_kernel.workspace.rules import shown
from zeish_kernel.workspace.transfer import Offer

_MOST_BEGINNINGS = 4
"""A program that keeps renaming folders must not keep a round from ending."""
_MOST_RACES = 16
"""Nor must another writer that keeps changing the same files."""


class Rounds:
    def __init__(self, peer: Peer) -> None:
        self.peer, self._host = peer, peer.host
        self.leads = peer.reason != "clone"
        """Its changes go out."""
        self.unsent: set[str] = set()
        self.outbound = Outbound(peer)
        self._has_begun = self._told_of_outside = False
        self._adopted = ""
        """The output folder of the branch that this machine comes from, until its changes have come out again."""

    @property
    def host_has_news(self) -> bool:
        """Asked in the order in which news travels, as another thread may be passing it on."""
        host = self._host
        return not self._has_begun or host.project.is_stale() or host.is_refreshing or bool(self.peer.pending)

    async def run(self, progress: Say, *, asked: bool) -> None:
        for left in reversed(range(_MOST_BEGINNINGS)):
            self.peer.can_begin_again = bool(left)
            with contextlib.suppress(Overtaken):
                return await self._run(progress, asked)

    async def _run(self, progress: Say, asked: bool) -> None:
        peer = self.peer
        self._host.project.tree.walk_if_blind()
        if not self._has_begun:
            await to_the_end(self._begin())
        if self.host_has_news:
            await inbound.move_folders(peer)
        reply = await peer.changes()
        if moved := peer.gates.intersection(reply.each("moved", str)):
            for gate in moved:
                await inbound.open_gate(peer, gate, progress, contextlib.nullcontext)
            reply = await peer.changes()
        if self.leads:
            self.unsent = await self.outbound.take(reply, progress, asked=asked)
            self._tell_of_outside(reply.each("outside", str))
            for _ in range(_MOST_RACES if asked else 1):
                if not (self.outbound.has_merged or self.outbound.was_overtaken):
                    break
                self.unsent = await self.outbound.take(await peer.changes(), progress, asked=asked)
            if (out := self._adopted) and not self.unsent:
                self._adopted = ""
                await peer.on_host(lambda _: review.drop(self._host, out, only_adopted=True))
        else:
            self.unsent = set(Offer.of(reply, "").changes)
        if peer.reason == "recover":
            return self._tell()
        if peer.booted:  # a file may have kept its time and lost its content
            files = (
                path for path, version in peer.base.items() if "." in version and path not in self.unsent
            )
            await to_the_end(peer.agree(dict.fromkeys(files, STALE), "base", recovered=True))
            peer.booted = False
        if self.host_has_news or peer.waiting:
            await inbound.update(peer, self.unsent, progress)
        self._tell()

    async def _begin(self) -> None:
        peer, host = self.peer, self._host
        facts = await peer.begin()
        if peer.base and not facts.whole("epoch"):
            versions, lacking = await peer.on_host(lambda project: released.upgraded(peer.base, project))
            await peer.agree(versions, "base")
            await peer.agree(lacking, "again")
        owner, at = facts.optional("owner") or "", facts.whole("at") or facts.whole("born") or 0
        if self.leads and owner != host.owner and owner.startswith(BRANCH):
            await peer.agree(
                await peer.on_host(lambda _: rewind.before_branch(host, peer.base, owner, at)), "again"
            )
            if host.project.layout.is_trunk_of(out := owner.removeprefix(BRANCH)):
                self._adopted = out
        if peer.reason == "wake" or (peer.reason == "start" and owner != host.owner):
            host.begin_epoch()
            await peer.agree({}, "base", facts=peer.stand())
        elif peer.reason in ("start", "restore", "resume"):
            await self._rewind(facts.whole("epoch") or 0, at)
        self._has_begun = True

    async def _rewind(self, epoch: int, at: int) -> None:
        peer, host, moved = self.peer, self._host, await inbound.move_folders(self.peer)

        def versions_of(project: Project, paths: Iterable[str]) -> dict[str, str]:
            return {path: version_of(project.view.get(path)) for path in paths}

        def wanted(project: Project) -> tuple[dict[str, str], set[str]]:
            host.begin_epoch()
            return rewind.wanted(host, peer.base, epoch, at, moved, later_epochs=peer.reason != "resume")

        def take_back(project: Project) -> tuple[dict[str, str], set[str], Landed, dict[str, str]]:
            versions, spared = wanted(project)
            landed, lacking = rewind.take_back(host, versions, moved)
            return versions, spared, landed, versions_of(project, lacking)

        if host.keeps_outputs:
            present = await peer.on_host(lambda project: versions_of(project, wanted(project)[0]))
            return await peer.agree(present, "base", facts=peer.stand())
        versions, spared, landed, lacking = await peer.on_host(take_back)
        hollow = {row[1] for row in await inbound.placeholders(peer)} if lacking else set()
        peer.again = {p: versions[p] for p in lacking.keys() - hollow if peer.base.get(p) == versions[p]}
        await peer.agree({path: lacking[path] for path in peer.again}, "again", facts=peer.stand())
        failed = {
            **dict.fromkeys(spared, "you or another notebook have changed, applied or moved it since"),
            **dict.fromkeys(lacking.keys() - peer.again.keys(), f"its earlier version has left {EARLIER}/"),
            **{path: str(error.strerror) for path, error in landed.failed.items()},
        }
        layout = host.project.layout
        for why, paths in reports.by_reason(failed):
            peer.say(f"Not taken back: {reports.some(paths, layout.from_notebook)} ({why}).")
        if kept := [*landed.kept, *filter(lacking.get, peer.again)]:
            peer.say(
                f"Taken back on the host: {reports.some(kept, layout.from_notebook)}. "
                f"What was there stays in {layout.from_notebook(layout.out)}/{EARLIER}/ for {earlier.DAYS} days."
            )

    def _tell_of_outside(self, paths: list[str]) -> None:
        for path in [] if self._told_of_outside else paths:
            if path.startswith("~/") or (path.startswith("/") and os.path.isdir(parent(path) or path)):
                self._told_of_outside = True
                return self.peer.say(
                    f"{shown(path)} is outside the project, so it stays in the machine: "
                    f"write it under {shown(self.peer.root)}, or use %download."
                )

    def _tell(self) -> None:
        peer, project = self.peer, self._host.project
        name = project.layout.from_notebook
        conflicts, self._host.conflicts = self._host.conflicts, {}
        if conflicts:
            names = reports.some(conflicts, name), reports.some(conflicts.values(), name)
            peer.say(self._host.conflict.format(*names))
        reasons = {
            **dict.fromkeys(
                peer.left_out,
                f"the workspace is past the {format_size(project.settings.workspace_limit)} of `workspace_limit`: "
                "use %upload PATH to get one",
            ),
            **dict.fromkeys(
                project.tree.unlisted,
                f"the workspace has more than {MOST_ENTRIES:,} files: list what isn't needed in .zeishignore",
            ),
            **dict.fromkeys(
                (path for path in list(project.links_outside) if project.is_withheld(path)),
                f"a link that leads outside the workspace: add its folder to `data_folders` in {user_file()}",
            ),
        }
        peer.tell(reasons, lambda names, why: f"Left out: {names} ({why}).")
        peer.tell({"": project.trouble} if project.trouble else {}, lambda _, why: why)
