"""Gives the host back the memory and the disk space that a guest has freed. None of it must succeed."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.fields import Answer
from zeish_kernel.base.tasks import log, to_the_end
from zeish_kernel.errors import GuestError, RequestRefused, SnapshotError
from zeish_kernel.link import Channel, Link, Reply
from zeish_kernel.vmm.driver import Driver
from zeish_kernel.vmm.pages.tracee import on_a_thread

_LOOK_SECONDS = 5
_SMALL = 128 << 20
"""A VMM that has written less isn't looked at."""
_SHARE_OF_A_CORE = 0.002
_MOST_EXTENTS = 4096


class Space:
    def __init__(
        self,
        driver: Driver,
        link: Link,
        open: Callable[[str], Channel],
        call: Callable[..., Awaitable[Reply]],
        busy: asyncio.Lock,
    ) -> None:
        """`open` and `call` are the machine's, and `busy` is held while it is saved."""
        self._driver = driver
        self._link = link
        self._open = open
        self._call = call
        self._busy = busy
        self._asking = asyncio.Lock()
        self._asked = False

    async def find_free_pages(self) -> None:
        """Let the driver read which pages are free."""
        memory = self._driver.memory
        async with self._asking:
            if not self._asked:
                self._asked = True
                try:
                    answer = await self._call("memory.page_records", {"size": memory.size})
                    await asyncio.to_thread(memory.learn_page_records, answer.data)
                except (GuestError, RequestRefused, SnapshotError, OSError) as error:
                    log.info("This machine's free pages are kept like any others. %s", error)

    async def release_memory(self) -> None:
        """It runs for as long as the machine does, unless it can do nothing."""
        memory = self._driver.memory
        try:
            while True:
                await asyncio.sleep(_LOOK_SECONDS)
                if memory.written() >= _SMALL and self._link.abilities:
                    break
            await self.find_free_pages()
            if not memory.free:
                return
            from zeish_kernel.vmm.pages.release import Release

            release = Release(memory.mapping, memory.free)

            def look() -> tuple[bool, float]:
                began = time.thread_time()
                return memory.written() >= _SMALL and release.is_due(), time.thread_time() - began

            while True:
                is_due, cost = await asyncio.to_thread(look)
                if is_due:
                    async with self._busy:
                        # A thread of the VMM may be stuck on the host's disk, and then it doesn't stop.
                        with contextlib.suppress(TimeoutError):
                            await to_the_end(on_a_thread(release.run))
                await asyncio.sleep(min(max(_LOOK_SECONDS, cost / _SHARE_OF_A_CORE), 2 * _LOOK_SECONDS))
        except (SnapshotError, OSError) as error:
            log.info("The memory that this machine frees stays with its VMM. %s", error)

    async def release_disk(self) -> None:
        """For a guest whose disk takes no discards."""
        try:
            with self._open("disk.free_extents") as frozen:
                async with asyncio.timeout(patience(120)):
                    await frozen.send({})
                    listed = Answer((await frozen.receive()).data).each("extents", object)
                await self._driver.discard(_checked_extents(listed, self._driver.hardware.disk))
        except (GuestError, RequestRefused, OSError) as error:
            log.info("The blocks of deleted files are kept. %s", error)


def _checked_extents(listed: list[object], size: int) -> list[tuple[int, int]]:
    """None overlaps another, so the work is bounded by the disk's size."""
    extents = []
    for extent in listed[:_MOST_EXTENTS]:
        match extent:
            case [int(start), int(length)] if 0 <= start < start + length <= size:
                extents.append((start, length))
    extents.sort()
    if any(start + length > following for (start, length), (following, _) in pairwise(extents)):
        raise GuestError("The guest's free extents overlap.")
    return extents
