"""Cells' output, from when it is gathered until its caller has had it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from zeish_kernel.kernel.execution import Execution


class Unread:
    def __init__(self) -> None:
        self._by_operation: dict[int, list[Execution]] = {}

    @property
    def size(self) -> int:
        return sum(one.size for held in self._by_operation.values() for one in held)

    @contextlib.contextmanager
    def holding(self, operation: object, *executions: Execution) -> Iterator[None]:
        """They keep their room until the operation's outermost block ends. A server's waits for its client."""
        is_outermost = id(operation) not in self._by_operation
        self._by_operation.setdefault(id(operation), []).extend(executions)
        try:
            yield
        finally:
            for one in self._by_operation.pop(id(operation)) if is_outermost else ():
                one.room.left += one.size
