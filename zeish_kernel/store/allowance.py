"""What a session may take of the process that holds it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterator, Iterator, Sequence

from zeish_kernel.store.records import Node, Ref


class Allowance:
    """As it stands it is that of a user's own process, where no neighbour needs protecting. A server's is less."""

    largest_message: float = math.inf
    """The most that one message of a guest's may weigh. See `base/weight.py`."""
    connections = 128
    """How many of a guest's connections are carried at once."""

    @contextlib.contextmanager
    def room_for(self, count: int, memory: int) -> Iterator[None]:
        """Count so many more machines, and so much more memory, for the block. It raises if they don't fit."""
        yield

    def fitting(self, memory: int) -> float:
        """How many more machines of that size fit."""
        return math.inf

    @contextlib.contextmanager
    def room_for_some(self, wanted: int, memory: int) -> Iterator[int]:
        """As many as fit, and at least one."""
        count = int(max(1, min(wanted, self.fitting(memory))))
        with self.room_for(count, count * memory):
            yield count

    @contextlib.asynccontextmanager
    async def storing(self, size: int, parent: Node, refs: Sequence[Ref]) -> AsyncIterator[None]:
        """The block publishes a snapshot of that size. It raises `StoreFull` if that doesn't fit."""
        yield
