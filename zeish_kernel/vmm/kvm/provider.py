"""Whether a VMM works on this host's KVM. That /dev/kvm opens proves nothing, so a guest is really run.

Every kernel start asks. The kept answer takes a few `stat` calls and one small read, and nothing heavy is
imported for it.
"""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from zeish_kernel.base import drivers, kvm
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError, SnapshotError, ZeishError
from zeish_kernel.store.records import Platform, Vmm
from zeish_kernel.vmm.jail import support
from zeish_kernel.vmm.kvm.kept_verdict import KeptVerdict
from zeish_kernel.vmm.provider import Provider, Verdict

Finder = Callable[[Home, Progress], Vmm]
"""Finds one binary, and may block. A HostError says why there is none."""


class KvmProvider(Provider):
    name: ClassVar[str]
    """The driver's."""
    program: ClassVar[str]
    """Its name on PATH."""
    card_needs_tap: ClassVar[bool] = False
    """A machine that was saved with a network card loads only where the jail has a tap."""

    @abstractmethod
    def describe(self, home: Home, progress: Progress) -> Vmm:
        """The `Finder` of the program on PATH."""

    def finders(self, home: Home) -> Sequence[Finder]:
        """In the order that their binaries are tried."""
        return [self.describe]

    def downloads(self, home: Home) -> list[Path]:
        """Its binaries in the home. The probe is made anew when one changes."""
        return []

    async def probe(self, home: Home, progress: Progress, *, fresh: bool = False) -> Verdict:
        if obstacle := kvm.obstacle():
            return Verdict(None, obstacle.cause, obstacle.cure)
        kept = KeptVerdict(home, self.program, self.downloads)
        if not fresh and (verdict := kept.recall()):
            return verdict

        import asyncio

        from zeish_kernel.base.locks import try_lock

        lock = os.open(home.folder("probe"), os.O_RDONLY)
        try:
            while not try_lock(lock):
                await asyncio.sleep(0.1)
            if fresh or not (verdict := kept.recall()):
                kept.remember(verdict := await self._examine(home, progress))
            return verdict
        finally:
            os.close(lock)

    async def _examine(self, home: Home, progress: Progress) -> Verdict:
        import asyncio

        refusals: list[Verdict] = []
        for finder in self.finders(home):
            try:
                vmm = await asyncio.to_thread(finder, home, progress)
            except HostError as error:
                verdict = Verdict(None, error.cause, error.cure)
            else:
                verdict = await self._try(vmm, home, progress)
            if verdict.vmm:
                return replace(verdict, reason=", and ".join(each.reason for each in (*refusals, verdict)))
            refusals.append(verdict)
        return Verdict(None, ", and ".join(each.reason for each in refusals), refusals[-1].cure)

    async def _try(self, vmm: Vmm, home: Home, progress: Progress) -> Verdict:
        import asyncio

        from zeish_kernel.images import linux
        from zeish_kernel.vmm.kvm import trial

        title = f"{drivers.title(self.name)} {vmm.version}"
        # A failure to fetch Linux says nothing of this VMM, and stops every other too.
        kernel = await asyncio.to_thread(linux.ensure, home, progress)
        progress(f"Trying {title} on this host")
        try:
            # A busy host gets long: a wrong no would cost its user the hardware boundary.
            await trial.run(self.driver_class(), vmm, kernel, home, patience(40))
        except (ZeishError, OSError) as error:
            cause = error.cause if isinstance(error, ZeishError) else str(error)
            cure = "stop any other hypervisor, look for KVM in `dmesg`, and try again with `zeish doctor`"
            if isinstance(error, TimeoutError):
                cure = "if this host is only slow or busy, set ZEISH_PATIENCE=5 and try again with `zeish doctor`"
            elif isinstance(error, HostError | SnapshotError) and error.cure:
                cure = error.cure
            return Verdict(None, f"{title} failed its probe ({cause})", cure)
        return Verdict(vmm, f"a probe guest booted, was saved and was loaded on {title}")

    async def for_snapshot(self, home: Home, progress: Progress, saved: Platform) -> Verdict:
        title = drivers.title(self.name)
        if lack := self.missing_tap(saved):
            return Verdict(None, f"its network card needs a tap on {title}, and {lack.cause}")
        verdict = await self.probe(home, progress)
        return verdict if verdict.vmm else replace(verdict, reason=f"{title} saved it and {verdict.reason}")

    def missing_tap(self, saved: Platform) -> support.Lack | None:
        return support.find().no_tap if self.card_needs_tap and "net" in saved.hardware.devices else None

    def kept_verdict(self, home: Home) -> Verdict | None:
        return KeptVerdict(home, self.program, self.downloads).recall()

    def host_facts(self) -> tuple[str, ...]:
        # Each changes what KVM shows a guest, and so what a saved one counts on.
        return os.uname().release, kvm.cpu().get("microcode", "")
