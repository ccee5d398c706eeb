"""What a driver knows of the host, before and after any machine runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from zeish_kernel.base.findings import Finding
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.store.records import Platform, Vmm

if TYPE_CHECKING:
    from zeish_kernel.vmm.driver import Driver


@dataclass(frozen=True)
class Verdict:
    """Whether a VMM will do on this host."""

    vmm: Vmm | None
    """The one that will, if any."""
    reason: str
    """A clause on what was found."""
    cure: str = ""
    """A clause on what would turn a no into a yes."""


class Provider(ABC):
    """Finds one kind of VMM on this host. Each driver's `provider.py` has an instance, named `PROVIDER`.

    With `auto`, every start imports the providers that refuse, too. So one that may refuse imports its
    driver only in the methods that need it.
    """

    @abstractmethod
    def driver_class(self) -> type[Driver]:
        """What runs one machine."""

    @abstractmethod
    async def probe(self, home: Home, progress: Progress, *, fresh: bool = False) -> Verdict:
        """Whether new machines can run here. `fresh` ignores a kept answer. An error ends `auto`'s search."""

    async def for_snapshot(self, home: Home, progress: Progress, saved: Platform) -> Verdict:
        """The VMM with the best chance to load what `saved` wrote. `Driver.mismatch` has the last word."""
        return await self.probe(home, progress)

    def kept_verdict(self, home: Home) -> Verdict | None:
        """The last probe's answer, if it still holds."""
        return None

    def max_memory(self, vmm: Vmm) -> int | None:
        """The most that `memory = "auto"` may give, if this VMM has a limit."""
        return None

    def release(self, folder: Path) -> None:
        """Let go of what a dead machine holds outside its folder. That may be another driver's machine."""
        return None

    def host_facts(self) -> tuple[str, ...]:
        """What else of this host a template rests on, besides its `Vmm`. A new one is built when these change."""
        return ()

    async def checks(self, home: Home) -> list[Finding]:
        """What `zeish doctor` adds when this driver is the chosen one."""
        return []
