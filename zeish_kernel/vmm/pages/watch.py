"""One VMM's changed pages, by the best way that this host allows."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from zeish_kernel.base.findings import Finding
from zeish_kernel.vmm.pages import userfault
from zeish_kernel.vmm.pages.memory import GuestMemory

if TYPE_CHECKING:
    from zeish_kernel.store.pages import PageWriter
    from zeish_kernel.vmm.pages.private_pages import PrivatePages
    from zeish_kernel.vmm.pages.written_pages import WrittenPages


class PageWatch:
    """It rests on the host's page tables, so it sees what the VMM, KVM and the guest write alike."""

    def __init__(self, memory: GuestMemory) -> None:
        self._memory = memory
        self._userfault: BinaryIO | None = None
        self._pages: WrittenPages | PrivatePages | None = None

    async def attach(self, pid: int) -> None:
        """Call it once the process is the VMM, and before any guest has run there."""
        self._userfault = await userfault.take(pid)

    @staticmethod
    def preload() -> None:
        importlib.import_module(f"{__package__}.written_pages")

    def prepare(self) -> None:
        """Call it before the guest is paused for a capture."""
        if self._pages:
            return
        from zeish_kernel.vmm.pages.written_pages import WrittenPages

        if self._userfault:
            with contextlib.suppress(OSError):
                self._pages = WrittenPages(self._memory, self._userfault)
                return
        from zeish_kernel.vmm.pages.private_pages import PrivatePages

        self._pages = PrivatePages(self._memory)

    async def capture(self, writer: PageWriter) -> None:
        """Write the pages that have changed since `settle`. The VMM must not be writing."""
        assert self._pages
        await asyncio.to_thread(self._pages.capture, writer)

    def settle(self) -> None:
        assert self._pages
        self._pages.settle()

    def close(self) -> None:
        self._pages = None  # its tables are large, and a stopped machine may wait long for Python's collector
        if self._userfault:
            self._userfault.close()


def check() -> Finding:
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    allowed = not yama.exists() or int(yama.read_text()) <= 1
    detail = f"a kernel {'may' if allowed else 'may not'} read its VMM's changed pages"
    return Finding("Snapshots", allowed, detail, "Run `sudo sysctl kernel.yama.ptrace_scope=1`.")
