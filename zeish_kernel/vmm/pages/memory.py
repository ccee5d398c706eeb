"""A guest's memory as its driver has it. NumPy is imported only by what needs it, and a plain start needs none."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeish_kernel.base.sizes import private_memory
from zeish_kernel.errors import MachineError, SnapshotError
from zeish_kernel.vmm.pages.tracee import MMAP, Tracee, TracingFailed, on_a_thread

if TYPE_CHECKING:
    from zeish_kernel.store.overlay import Overlay
    from zeish_kernel.vmm.pages.free_pages import FreePages
    from zeish_kernel.vmm.pages.mapping import Mapping


class GuestMemory:
    def __init__(self, file: Path, size: int, pid: Callable[[], int]) -> None:
        self.file = file
        self.size = size
        self._pid = pid
        self.overlay: Overlay | None = None
        """What the snapshot has beyond the file."""
        self.free: FreePages | None = None
        """Once the guest has said where it records its free pages."""

    @cached_property
    def mapping(self) -> Mapping:
        from zeish_kernel.vmm.pages.mapping import Mapping

        return Mapping(self._pid(), self.file, self.size)

    def learn_page_records(self, answer: dict[str, Any]) -> None:
        from zeish_kernel.vmm.pages.free_pages import FreePages, PageRecords

        overlaid = self.overlay.pages() if self.overlay else None
        self.free = FreePages(self.mapping, PageRecords.checked(answer, self.size), overlaid)

    def close(self) -> None:
        self.overlay = self.free = None

    def written(self) -> int:
        """How many bytes the VMM has of its own."""
        return private_memory(self._pid())

    def written_in_use(self) -> int:
        """Those that the guest hasn't freed since, or 0 if that can't be told."""
        with contextlib.suppress(SnapshotError, OSError):
            if self.free:
                return self.free.bytes_in_use(self.mapping.private())
        return 0

    def most_dirty(self) -> int:
        """How many bytes KVM's log may mark. A page that the VMM has given back keeps its mark."""
        return self.written() + (self.free.dropped if self.free else 0)

    async def apply_overlay(self) -> None:
        """For a VMM that has mapped the file, and read none of it."""
        async with self.overlay_when_mapped():
            pass

    @contextlib.asynccontextmanager
    async def overlay_when_mapped(self) -> AsyncIterator[None]:
        """Around a request at which the VMM's main thread maps the file, and goes on to read it."""
        if not (overlay := self.overlay):
            yield
            return
        from zeish_kernel.vmm.pages import overlaying

        loop = asyncio.get_running_loop()
        held: asyncio.Future[None] = loop.create_future()
        mapped = False

        def trace() -> None:
            nonlocal mapped
            try:
                with Tracee.held(self._pid()) as tracee:
                    loop.call_soon_threadsafe(held.set_result, None)
                    while not (mapped := self._is_mapped()):
                        tracee.run_through(MMAP)
                    overlaying.apply(tracee, self.mapping, overlay)
            except ProcessLookupError as error:
                raise MachineError("The VMM ended while the snapshot's memory was mapped.") from error
            except OSError as error:
                raise TracingFailed(f"The snapshot's memory couldn't be mapped ({error}).") from error

        tracing = on_a_thread(trace)
        # If the block fails, the VMM is stopped, which ends the tracing with an error of no interest.
        tracing.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([held, tracing], return_when=asyncio.FIRST_COMPLETED)
        try:
            if not tracing.done() or not tracing.exception():
                yield
        except MachineError:
            if not mapped:
                raise
            # A request fails too if the tracing has left it half of the memory, and then that is the cause.
            await tracing
            raise
        await tracing

    def _is_mapped(self) -> bool:
        with contextlib.suppress(SnapshotError):
            return bool(self.mapping)
        return False
