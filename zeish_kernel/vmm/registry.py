"""Gives a driver's code by its name, and chooses among the drivers. Each is imported when first asked for."""

import importlib
from typing import NamedTuple

from zeish_kernel.base import drivers
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError
from zeish_kernel.store.records import Platform, Vmm
from zeish_kernel.vmm.jail import support
from zeish_kernel.vmm.provider import Provider, Verdict


class Choice(NamedTuple):
    """The VMM for new machines, and a clause that says why."""

    vmm: Vmm
    reason: str


def provider(name: str) -> Provider:
    if not (declaration := drivers.declared().get(name)):
        raise HostError(f"This zeish-kernel has no driver for {name!r}", "upgrade it")
    found: Provider = importlib.import_module(f"{__package__}.{declaration.folder}.provider").PROVIDER
    return found


async def choose(home: Home, wanted: str, progress: Progress) -> Choice:
    """The driver that the `vmm` setting names, or for `auto` the first that passes its probe."""
    if wanted != "auto":
        verdict = await provider(wanted).probe(home, progress)
        if not verdict.vmm:
            cause = f"The `vmm` setting asks for {drivers.title(wanted)}, but {verdict.reason}"
            raise HostError(cause, verdict.cure)
        return Choice(verdict.vmm, "the `vmm` setting asks for it")
    refusals: list[str] = []
    for name in drivers.declared():
        verdict = await provider(name).probe(home, progress)
        if verdict.vmm:
            return Choice(verdict.vmm, ", and ".join(refusals) or verdict.reason)
        if verdict.reason not in refusals:  # without KVM, all that need it say the same
            refusals.append(verdict.reason)
    raise HostError(f"No VMM works here, because {', and '.join(refusals)}", "run `zeish doctor`")


def last_refusal(home: Home) -> Verdict | None:
    """If every driver that has kept an answer said no, the last one's: it asks least of a host."""
    kept = [verdict for name in drivers.declared() if (verdict := provider(name).kept_verdict(home))]
    return kept[-1] if kept and not any(verdict.vmm for verdict in kept) else None


async def for_snapshot(home: Home, wanted: str, progress: Progress, saved: Platform) -> Verdict:
    """The VMM that loads what `saved` wrote, if this host has one and the `vmm` setting allows it."""
    name = saved.vmm.name
    if name not in drivers.declared():
        return Verdict(None, f"{name} saved it and this zeish-kernel has no such driver")
    if drivers.is_emulated(name) and drivers.demands_kvm(wanted):
        allowed = drivers.title(wanted)
        return Verdict(None, f"{drivers.title(name)} saved it and the `vmm` setting allows only {allowed}")
    known = drivers.declared()
    if saved.imported and drivers.demands_kvm(wanted) and known[name].rank > known[wanted].rank:
        theirs, ours = drivers.title(name), drivers.title(wanted)
        cause = f"it is an imported snapshot of {theirs}, and the `vmm` setting asks for {ours}"
        return Verdict(None, cause, f'if you trust it, set `vmm` to "{name}"')
    # Its device state is a stranger's, and may name the host's files or attack the code that reads it.
    if saved.imported and (lack := support.find().no_jail):
        return Verdict(None, f"an imported snapshot is loaded only in the jail, and {lack.cause}", lack.cure)
    verdict = await provider(name).for_snapshot(home, progress, saved)
    if verdict.vmm and (reason := provider(name).driver_class().mismatch(saved.vmm, verdict.vmm)):
        return Verdict(None, reason)
    return verdict
