"""One store's end of its transfers, and the procedure that moves a snapshot between two such ends."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from zeish_kernel.errors import SnapshotNotFound, ZeishError
from zeish_kernel.store import names, transfer
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store, new_id
from zeish_kernel.store.transfer import Offer, Piece, Receiver, Sender

P = ParamSpec("P")
T = TypeVar("T")
RECENT = 8
"""How many snapshots each end holds on to, so that the next can be sent as a change to one of them."""
_CHUNKS_IN_FLIGHT = 4


class TransferEndpoint:
    """Any thread may call it. A transfer is known by its ticket."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._senders: dict[str, Sender] = {}
        self._receivers: dict[str, Receiver] = {}
        self._recent: list[Node] = []
        self._lock = threading.Lock()

    def has(self, node_id: str) -> bool:
        try:
            return not transfer.is_away(self.store.node(node_id))
        except SnapshotNotFound:
            return False

    def hold(self, node_id: str, refs: Sequence[Ref] = ()) -> bool:
        """Keep a snapshot as a recent one, and under `refs`. Returns whether it is here."""
        with self._lock:
            if not (held := names.add_if_whole(self.store, node_id, refs)):
                return False
            self._recent.append(held)
            earlier = [node for node in self._recent[:-1] if node.id == node_id]
            for node in earlier or self._recent[:-RECENT]:
                self._recent.remove(node)
                self.store.unpin(node)
        return True

    def offer(self, ticket: str, node_id: str) -> Offer:
        sender = self._senders[ticket] = Sender(self.store, node_id)
        return sender.offer

    def piece(self, ticket: str, id: str) -> Piece:
        return self._senders[ticket].piece(id)

    def read(self, ticket: str, id: str, offset: int) -> bytes:
        return self._senders[ticket].read(id, offset)

    def lacks(self, ticket: str, offer: Offer) -> list[str]:
        receiver = self._receivers[ticket] = Receiver(self.store, offer)
        return receiver.lacks()

    def expect(self, ticket: str, piece: Piece) -> bool:
        return self._receivers[ticket].expect(piece)

    def write(self, ticket: str, id: str, offset: int, chunk: bytes) -> None:
        self._receivers[ticket].write(id, offset, chunk)

    def commit(self, ticket: str, refs: Sequence[Ref]) -> None:
        node = self._receivers[ticket].commit()
        try:
            self.hold(node.id, refs)
        finally:
            self.store.unpin(node)

    def finish(self, ticket: str) -> None:
        if end := self._senders.pop(ticket, None) or self._receivers.pop(ticket, None):
            end.close()


class Port(Protocol):
    """A way to call an endpoint's methods, wherever it is. It raises only our own errors."""

    async def ask(
        self, method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...


class LocalPort:
    def __init__(self, endpoint: TransferEndpoint) -> None:
        self._endpoint = endpoint

    async def ask(self, method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, self._endpoint, *args, **kwargs)


class Transfer:
    """Moves snapshots from one endpoint to another. A failure or a cancel leaves no part of one at either."""

    def __init__(self, source: Port, sink: Port, announce: Callable[[int], None] = lambda size: None) -> None:
        """`announce` hears the size of what is about to be sent."""
        self._source = source
        self._sink = sink
        self._announce = announce
        self.moved = 0

    async def move(self, node_id: str, refs: Sequence[Ref] = ()) -> None:
        if await self._sink.ask(TransferEndpoint.hold, node_id, refs):
            return
        with contextlib.suppress(transfer.Outdated):
            return await self._attempt(node_id, refs)
        await self._attempt(node_id, refs)

    async def _attempt(self, node_id: str, refs: Sequence[Ref]) -> None:
        source, sink, ticket = self._source, self._sink, new_id()
        try:
            offer = await source.ask(TransferEndpoint.offer, ticket, node_id)
            pieces = [
                await source.ask(TransferEndpoint.piece, ticket, id)
                for id in await sink.ask(TransferEndpoint.lacks, ticket, offer)
            ]
            pieces = [piece for piece in pieces if await sink.ask(TransferEndpoint.expect, ticket, piece)]
            self._announce(sum(piece.size for piece in pieces))
            self.moved += len(offer.state)
            chunks = iter([(p.id, offset) for p in pieces for offset in range(0, p.size, transfer.CHUNK)])
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(_CHUNKS_IN_FLIGHT):
                        group.create_task(self._carry(ticket, chunks))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            await sink.ask(TransferEndpoint.commit, ticket, refs)
        finally:
            for end in (source, sink):
                with contextlib.suppress(ZeishError):  # a dead node cleans up by itself
                    await end.ask(TransferEndpoint.finish, ticket)

    async def _carry(self, ticket: str, chunks: Iterator[tuple[str, int]]) -> None:
        for id, offset in chunks:
            chunk = await self._source.ask(TransferEndpoint.read, ticket, id, offset)
            await self._sink.ask(TransferEndpoint.write, ticket, id, offset, chunk)
            self.moved += len(chunk)
