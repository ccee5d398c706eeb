"""What the host knows of one machine's tree."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from zeish_guest import wire
from zeish_guest.workspace.tree import ancestors, renamed
from zeish_kernel.base.fields import Answer
from zeish_kernel.base.weight import VALUE
from zeish_kernel.link import Reply
from zeish_kernel.workspace import reports
from zeish_kernel.workspace.host_tree import HostTree
from zeish_kernel.workspace.parties import Guest, Say
from zeish_kernel.workspace.project import Project

T = TypeVar("T")
STALE = "?"
"""In the base: the machine's entry is to give way to the host's."""
_MOST_TOLD = 100_000


class Overtaken(Exception):
    """The user has renamed a folder since the round began, so the two sides' paths no longer compare."""


class Peer:
    def __init__(self, host: HostTree, machine: Guest, reason: str, say: Say, told: set[int]) -> None:
        """`reason` is as for `Workspace.attach`. `told` is what its kernel has said already."""
        self.host, self.machine, self.reason, self.say = host, machine, reason, say
        self.facts: Answer | None = None
        """What it said of its base, once it has."""
        self._beginning = asyncio.Lock()
        self.root = ""
        self.base: dict[str, str] = {}
        """A copy of the machine's."""
        self.growth = 0
        """About how much memory that has gained since the machine told it."""
        self.gates: set[str] = set()
        self.pending: set[str] = set()
        """The paths that the host has changed since it last compared them."""
        self.waiting: set[str] = set()
        """Those that differ and couldn't go in."""
        self.unmovable: set[tuple[str, str]] = set()
        """The renames of folders that the machine has refused. They cross as a deletion and a creation."""
        self.can_begin_again = False
        self.left_out: set[str] = set()
        self.beside: dict[str, tuple[str, str]] = {}
        """By the path of a conflict that lasts: the name and the version of the machine's copy."""
        self.again: dict[str, str] = {}
        """The versions that a restore has brought back, and that only the machine has."""
        self.has_lazy = True
        """It may have placeholders or gates."""
        self.booted = False
        self._told = told

    def stand(self) -> dict[str, object]:
        """What a machine keeps of this moment, so that a restore can tell the writes that came after it."""
        return {"owner": self.host.owner, "epoch": self.host.epoch, "at": time.time_ns()}

    async def begin(self) -> Answer:
        def follow(project: Project) -> None:
            self.pending.update(project.view, self.base)
            project.followers.append(self.pending)

        async with self._beginning:
            if not self.facts:
                is_new, root = self.reason == "new", self.host.project.layout.guest_root
                if is_new:
                    self.host.begin_epoch()
                args = {
                    "root": root,
                    "move": is_new,
                    "now": time.time_ns(),
                    "facts": self.stand() if is_new else {},
                }
                facts = Answer((await self.call("begin", args)).data)
                self.root, self.base, self.booted = (
                    facts.text("root", 4096),
                    facts.table("base"),
                    facts.flag("booted"),
                )
                self.gates = set(facts.each("gates", str))
                await self.on_host(follow)
                self.facts = facts
            return self.facts

    def is_gated(self, path: str) -> bool:
        return bool(self.gates) and path not in self.base and not self.gates.isdisjoint(ancestors(path))

    async def call(self, name: str, args: dict[str, Any] | None = None, *blobs: bytes) -> Reply:
        return await self.machine.call(f"tree.{name}", args, *blobs, limit=wire.MAX_MESSAGE >> 2, seconds=600)

    async def changes(self) -> Answer:
        return Answer((await self.call("changes")).data)

    async def on_host(self, work: Callable[[Project], T]) -> T:
        return await self.host.run(work)

    async def in_round(self, work: Callable[[Project], T]) -> T:
        """For work that compares the two sides. It isn't begun if that raises `Overtaken`."""

        def checked(project: Project) -> T:
            if self.can_begin_again and self.base and self.renamed_folders(project).items() - self.unmovable:
                raise Overtaken
            return work(project)

        return await self.on_host(checked)

    def renamed_folders(self, project: Project) -> dict[str, str]:
        """Those that the machine still has under their old paths."""
        moves: dict[str, str] = {}
        for new in sorted(
            path for path in self.pending if path in project.tree.inside and path not in self.base
        ):
            names = project.ledger.names_of(project.own[new]) if new in project.view else []
            old = next((name for name in names if name in self.base and name not in project.view), new)
            is_gated = not self.gates.isdisjoint([old, *ancestors(old), *ancestors(new)])
            if renamed(old, moves) != new and old != new and not is_gated:
                moves[old] = new
        return moves

    def record(self, versions: Mapping[str, str]) -> None:
        for path, version in versions.items():
            self.growth += (bool(version) - (path in self.base)) * (sys.getsizeof(path) + 2 * VALUE)
            if version:
                self.base[path] = version
            else:
                self.base.pop(path, None)

    async def agree(self, versions: Mapping[str, str], way: str, **more: Any) -> None:
        """`way` is `listed`, `base` or `again`: see the guest's `Replica.agree`."""
        if versions or more:
            await self.call("agree", {"versions": versions, "as": way, "facts": {}, **more})
            self.record(versions)
            self.pending.update(versions)

    def tell(self, reasons: Mapping[str, str], sentence: Callable[[str, str], str]) -> None:
        """Say each reason once for a path. `sentence` gets the names, as a cell would write them, and the reason."""
        news = {path: why for path, why in reasons.items() if hash((path, why)) not in self._told}
        if len(self._told) < _MOST_TOLD:
            self._told.update(map(hash, news.items()))
            for why, paths in reports.by_reason(news):
                self.say(sentence(reports.some(paths, self.host.project.layout.from_notebook), why))
