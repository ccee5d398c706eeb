"""Decides when a round is run, and with which of a kernel's machines."""

from __future__ import annotations

import asyncio
import contextlib
import time

from zeish_kernel.base.tasks import as_error, log
from zeish_kernel.errors import HostError, ZeishError
from zeish_kernel.workspace.host_tree import HostTree
from zeish_kernel.workspace.lazy_files import LazyFiles
from zeish_kernel.workspace.parties import Guest, Say
from zeish_kernel.workspace.peer import Peer
from zeish_kernel.workspace.rounds import Rounds
from zeish_kernel.workspace.rules import shown

_CLONE_GRACE = 0.1
"""A clone's body gets the guest's CPU first: most never wait for a file."""
_STUCK_SECONDS = 10
"""A machine that is being replaced, and is silent for so long, isn't waited for."""
_RETRY_SECONDS = 10
_POLL_SECONDS = 0.4
_RESTS_PER_TRY = 8
"""What may well be in vain, such as a walk of a tree that raises no events, takes so little of the time."""


class FileSync:
    def __init__(self, host: HostTree, say: Say, lock: asyncio.Lock | None = None) -> None:
        self.host = host
        self.say = say
        """Shows a line in the last cell's context."""
        self.lock = lock or asyncio.Lock()
        """Held for a round."""
        self._machines: dict[Guest, tuple[Rounds, LazyFiles]] = {}
        self._current: Rounds | None = None
        self._following: asyncio.Task[None] | None = None
        self._replaced: set[Guest] = set()
        self.told: set[int] = set()
        """A hash of each path and reason that it doesn't say again."""

    @property
    def peers(self) -> list[Peer]:
        return [rounds.peer for rounds, _ in self._machines.values()]

    def of(self, machine: Guest) -> tuple[Rounds, LazyFiles]:
        if machine not in self._machines:
            raise machine.died.result()
        return self._machines[machine]

    async def attach(self, machine: Guest, reason: str) -> None:
        """It takes the place of the last machine at its first round."""
        old, keeps_outputs = self._current, self.host.keeps_outputs
        if old and (reason in ("new", "resume", "wake") or (reason == "restore" and keeps_outputs)):
            await self._part_with(old.peer.machine)
        peer = Peer(self.host, machine, reason, lambda text: self.say(text), self.told)
        rounds, lazy_files = self._machines[machine] = Rounds(peer), LazyFiles(peer, self.lock)
        machine.died.add_done_callback(lambda _: self._forget(machine))
        lazy_files.serve(_CLONE_GRACE if reason == "clone" else 0)
        is_aside = reason == "clone" and self._following  # as one that is read while the kernel sleeps
        if not old and not is_aside and reason != "restore" and len(self._machines) == 1:
            self._turn_to(rounds)

    async def _part_with(self, machine: Guest) -> None:
        """Its last files come out, for as long as they move."""
        with contextlib.suppress(ZeishError):
            await machine.call("tree.ping", seconds=_STUCK_SECONDS)
            if await self.sync(machine, self.say):
                return
        self.say("The last machine may have files that didn't come out: %undo goes back to it.")

    def _forget(self, machine: Guest) -> None:
        rounds, _ = self._machines.pop(machine)
        project = self.host.project
        project.followers = [
            follower for follower in project.followers if follower is not rounds.peer.pending
        ]
        self._replaced.discard(machine)
        if rounds is self._current:
            self._current = None

    def _turn_to(self, rounds: Rounds) -> None:
        if self._current:
            self._replaced.add(self._current.peer.machine)
        if self._following:
            self._following.cancel()
        self._current, self._following = rounds, rounds.peer.machine.tasks.spawn(self._follow(rounds))

    async def sync(
        self, machine: Guest, progress: Say, *, asked: bool = True, if_host_has_news: bool = False
    ) -> bool:
        """Run a round with the session's machine. Returns whether all its changes are out."""
        rounds = self.of(machine)[0]
        if rounds is not self._current and machine not in self._replaced:
            self._turn_to(rounds)
        async with self.lock:
            if rounds is self._current and (
                rounds.host_has_news or rounds.peer.waiting or not if_host_has_news
            ):
                try:
                    await rounds.run(progress, asked=asked)
                except OSError as error:
                    cause = f"The project's files can't be used ({shown(str(error))})"
                    raise HostError(cause, "mend that, and run a cell") from None
        return not (rounds.leads and rounds.unsent)

    async def _follow(self, rounds: Rounds) -> None:
        """The guest's call blocks until it has news, so an idle machine costs the host only a look at its events."""
        machine, rest, is_due = rounds.peer.machine, 0.0, True
        watch: asyncio.Task[object] | None = None
        try:
            while True:
                began = time.monotonic()
                try:
                    if is_due:
                        await self.sync(machine, log.debug, asked=False)
                        rest = time.monotonic() + _RESTS_PER_TRY * (time.monotonic() - began)
                except Exception as failure:  # the next cell tries again, and says what fails
                    log.info("A round has failed. %s", as_error(failure))
                    await asyncio.sleep(_RETRY_SECONDS)
                if not watch or watch.done():
                    watch = asyncio.create_task(self._watch(machine))
                await asyncio.wait([watch], timeout=_POLL_SECONDS)
                is_rested = time.monotonic() > rest
                is_due = watch.done() or (
                    rounds.host_has_news and (is_rested or not self.host.project.tree.blind)
                )
                is_due |= is_rested and bool(rounds.peer.waiting or rounds.outbound.is_deferring)
        finally:
            if watch:
                watch.cancel()

    @staticmethod
    async def _watch(machine: Guest) -> None:
        """A hostile guest's early answer gets it no more rounds."""
        with contextlib.suppress(ZeishError):
            await asyncio.gather(machine.call("tree.watch", limit=1 << 16, seconds=None), asyncio.sleep(0.5))
            return
        await asyncio.sleep(_RETRY_SECONDS)
