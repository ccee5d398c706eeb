"""Decides when a machine's placeholders and gated folders get their content."""

from __future__ import annotations

import asyncio
import contextlib
import errno
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from zeish_kernel.base.fields import Answer
from zeish_kernel.base.tasks import log
from zeish_kernel.errors import ZeishError
from zeish_kernel.workspace import inbound
from zeish_kernel.workspace.peer import Peer
from zeish_kernel.workspace.rules import shown

_MOST_AT_ONCE = 16
_TRANSACTION_SECONDS = 0.5
"""How often a database that the host is writing is asked for again."""
_REST = 3
"""Seconds without a cell before anything is sent unasked: longer than an idle snapshot waits."""


@dataclass
class _Transfer:
    wanted: bool = False
    """A process waits for it."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class LazyFiles:
    """What a process waits for goes at once. The rest goes between cells, as it would slow one."""

    def __init__(self, peer: Peer, syncing: asyncio.Lock) -> None:
        self._peer, self._machine, self._syncing = peer, peer.machine, syncing
        self._transfers: dict[str, _Transfer] = {}
        self._idle = False
        self._stirred = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._prefetching: asyncio.Task[None] | None = None
        self._serving: asyncio.Task[None] | None = None

    def cell_began(self) -> None:
        self._idle = False
        if self._timer:
            self._timer.cancel()

    def cell_ended(self) -> None:
        self.cell_began()
        if self._peer.has_lazy or self._prefetching:
            self._timer = asyncio.get_running_loop().call_later(_REST, self._rested)

    def _rested(self) -> None:
        self._idle = True
        self._stirred.set()
        if not self._prefetching and not self._machine.died.done():
            self._prefetching = self._machine.tasks.spawn(self._prefetch())

    def serve(self, delay: float = 0) -> None:
        """Answer the machine's requests for as long as it runs."""
        if self._serving:
            self._serving.cancel()
        self._serving = self._machine.tasks.spawn(self._serve(delay))

    def reconsider(self) -> None:
        """Stop hurrying what an interrupted cell waited for. On a new channel the guest says who still waits."""
        if any(transfer.wanted for transfer in self._transfers.values()):
            for transfer in self._transfers.values():
                transfer.wanted = False
            self._peer.has_lazy = True
            self.serve()

    async def _serve(self, delay: float) -> None:
        await asyncio.sleep(delay)
        with contextlib.suppress(ZeishError), self._machine.open("tree.wants", 1 << 16) as wants:
            await wants.send({})
            async for want, _ in wants:
                self._start(str(want.get("key")), Answer(want).each("source", str), wanted=True)
                while len(busy := [t for t in self._transfers.values() if t.wanted]) >= _MOST_AT_ONCE:
                    await busy[0].ended.wait()

    async def fetch(self, key: str, *source: str, wanted: bool = True) -> None:
        await self._start(key, list(source), wanted=wanted).ended.wait()

    async def fetch_all(self, *, wanted: bool) -> None:
        peer = self._peer
        # A prefetch under way has cleared the mark, and is waiting for the cell to end.
        peer.has_lazy |= wanted and self._prefetching is not None
        while peer.has_lazy:
            peer.has_lazy = False
            for placeholder in await inbound.placeholders(peer):
                await self.fetch(*placeholder, wanted=wanted)
            for gate in sorted(peer.gates):
                await self.fetch(f"{gate}/", wanted=wanted)

    async def _prefetch(self) -> None:
        try:
            with contextlib.suppress(ZeishError):
                await self.fetch_all(wanted=False)
        finally:
            self._prefetching = None

    def _start(self, key: str, source: list[str], *, wanted: bool) -> _Transfer:
        if not (transfer := self._transfers.get(key)):
            transfer = self._transfers[key] = _Transfer()
            task = self._machine.tasks.spawn(self._run(key, source, transfer))
            task.add_done_callback(lambda _: self._end(key, transfer))
        transfer.wanted |= wanted
        self._stirred.set()
        return transfer

    def _end(self, key: str, transfer: _Transfer) -> None:
        if self._transfers.get(key) is transfer:
            del self._transfers[key]
        transfer.ended.set()

    async def _run(self, key: str, source: list[str], transfer: _Transfer) -> None:
        peer, (path, version, *_) = self._peer, (*source, key, "")

        def say(text: str) -> None:
            if transfer.wanted:
                peer.say(text)

        progress = say if peer.host.shows_progress else log.debug

        async def turn() -> None:
            while not (transfer.wanted or self._idle):
                self._stirred.clear()
                await self._stirred.wait()

        @contextlib.asynccontextmanager
        async def turn_between_rounds() -> AsyncIterator[None]:
            await turn()
            async with self._syncing:
                yield

        try:
            await turn()
            if key.endswith("/"):
                await peer.begin()
                return await inbound.open_gate(peer, key[:-1], progress, turn_between_rounds)
            while True:
                try:
                    return await inbound.fill(peer, key, path, version, progress, turn)
                except OSError as error:
                    if error.errno != errno.EBUSY or not transfer.wanted:
                        raise
                await asyncio.sleep(_TRANSACTION_SECONDS)
        except (OSError, ZeishError) as error:
            if not self._machine.died.done():
                reason = error.strerror if isinstance(error, OSError) else str(error)
                say(f"Not copied in: {shown(path)} ({shown(str(reason))}).")
                del self._transfers[key]  # a process that tries again at once needs a new one
                with contextlib.suppress(ZeishError):
                    await peer.call("deny", {"key": key})
