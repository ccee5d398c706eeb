"""Keeps snapshots apart from the cells that have variables of their own.

A copy of the machine takes such variables out of its kernels, but not out of the programs that the cell is running.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator


class EnvsGate:
    def __init__(self) -> None:
        self._cells = 0
        self._clear = asyncio.Event()
        self._clear.set()
        self._entry = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def cell(self) -> AsyncIterator[None]:
        """Run such a cell. Any number may at once."""
        async with self._entry:
            self._cells += 1
            self._clear.clear()
        try:
            yield
        finally:
            self._cells -= 1
            if not self._cells:
                self._clear.set()

    @contextlib.asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        """Wait for those that run, and hold new ones back."""
        async with self._entry:
            await self._clear.wait()
            yield
