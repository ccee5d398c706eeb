"""`zeish doctor`: what works on this host, and the cure for what doesn't."""

import argparse
import asyncio
import contextlib
import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from zeish_kernel import settings
from zeish_kernel.base import drivers, host_packages, incidents, kvm
from zeish_kernel.base.findings import Finding, as_sentence
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.version import VERSION
from zeish_kernel.cli import self_test, terminal
from zeish_kernel.cli.output import print_json, say
from zeish_kernel.errors import ZeishError
from zeish_kernel.images import catalog
from zeish_kernel.machine import choice
from zeish_kernel.store.records import Vmm
from zeish_kernel.vmm import registry

_ROOM = 5 << 30
_ESSENTIAL = ("Host", "Settings", "VMM")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--test",
        action="store_true",
        help="also start, snapshot, restore and fork a kernel, and time each step",
    )


def run(args: argparse.Namespace) -> int:
    essential = {*_ESSENTIAL, *(program.name for program in host_packages.PROGRAMS if program.required)}
    with terminal.progress() as progress:
        findings, vmm = _examine(progress)
        usable = all(finding.ok for finding in findings if finding.name in essential)
        results = self_test.run(Home(), progress) if args.test and usable else []
    passed = usable and all(result.ok for result in results)
    if args.json:
        report = {"ok": passed, "vmm": vmm and vmm.name, "findings": [asdict(f) for f in findings]}
        print_json({**report, "tests": list(map(asdict, results))} if args.test else report)
        return 0 if passed else 1
    width = max(len(finding.name) for finding in findings)
    for previous, finding in zip([None, *findings], findings, strict=False):
        mark = "ok" if finding.ok else "FAIL" if finding.name in essential else "no"
        # Without KVM, every VMM that needs it has the same to say.
        repeated = previous and (previous.detail, previous.cure) == (finding.detail, finding.cure)
        say(f"{mark:4}  {finding.name:{width}}  {'the same' if repeated else finding.detail}")
        if finding.cure and not finding.ok and not repeated:
            say(f"{'':{width + 8}}{finding.cure}")
    if args.test:
        say("", *(self_test.table(results) if usable else ["Nothing was tested: mend what failed first."]))
    return 0 if passed else 1


def _examine(progress: Progress) -> tuple[list[Finding], Vmm | None]:
    home, findings, step = Home(), [], "Host"
    try:
        choice.check_host()
        findings.append(Finding("Host", True, _host()))
        free = shutil.disk_usage(home.folder()).free
        cure = f"Free {format_size(_ROOM)}, or set ZEISH_HOME to a folder on a larger disk."
        findings.append(Finding("Home", free > _ROOM, f"{home.path}, with {format_size(free)} free", cure))
        findings += _programs()
        step = "Settings"
        chosen = settings.load(Path.cwd())
        step = "VMM"
        for driver in drivers.declared().values():
            if not driver.emulated:
                verdict = asyncio.run(registry.provider(driver.name).probe(home, progress, fresh=True))
                findings.append(
                    Finding(driver.title, bool(verdict.vmm), verdict.reason, as_sentence(verdict.cure))
                )
        vmm, reason = asyncio.run(choice.choose(home, chosen.vmm, progress))
    except ZeishError as error:
        return [*findings, Finding(step, False, error.cause, as_sentence(error.cure))], None
    memory, vcpus = choice.size(chosen, vmm)
    findings.append(Finding("VMM", True, f"{choice.describe(vmm)}, because {reason}"))
    isolation = f"Each machine has {choice.driver_class(vmm.name).isolation}."
    cure = "For code that you don't trust, make KVM work: see the rows above."
    findings.append(Finding("Isolation", not drivers.is_emulated(vmm.name), isolation, cure))
    findings.append(
        Finding("Size", True, f"{format_size(memory)} of memory and {vcpus} CPU{'s' * (vcpus > 1)}")
    )
    findings += asyncio.run(registry.provider(vmm.name).checks(home))
    findings += [*_surroundings(home), *_installed(home, chosen.image)]
    return [*findings, _incidents(home)], vmm


def _host() -> str:
    """What a bug report needs."""
    system = "an unknown system"
    with contextlib.suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    software = f"zeish-kernel {VERSION} on Python {platform.python_version()}"
    return (
        f"{software}, {system}, Linux {platform.release()}, {os.cpu_count()} of {kvm.cpu().get('model name')}"
    )


def _incidents(home: Home) -> Finding:
    counts = ", ".join(f"{kind}: {count}" for kind, count in sorted(incidents.counts(home).items()))
    cure = f"Report any that you didn't cause, with its file from {incidents.folder(home)}."
    return Finding("Incidents", not counts, counts or "no wake was retried, and no guest has panicked", cure)


def _programs() -> Iterator[Finding]:
    lacking = host_packages.missing()
    for program in lacking:
        yield Finding(
            program.name,
            False,
            f"missing; it is for {program.needed_for}",
            as_sentence(host_packages.cure([program])),
        )
    if not lacking:
        yield Finding("Programs", True, ", ".join(program.name for program in host_packages.PROGRAMS))


def _surroundings(home: Home) -> list[Finding]:
    from zeish_kernel.network import checks as network
    from zeish_kernel.vmm.jail import checks as jail

    return [*jail.checks(home), *network.checks(home)]


def _installed(home: Home, image: str) -> Iterator[Finding]:
    from jupyter_client.kernelspec import KernelSpecManager

    built = catalog.exists(home, image)
    cure = "Run `zeish install`." if image in catalog.BUILT_IN else f"Run `zeish image build {image}`."
    yield Finding("Image", built, f"{image} is {'built' if built else 'not built yet'}", cure)
    specs = KernelSpecManager().get_all_specs()
    ours = [name for name, entry in specs.items() if "zeish_provisioner" in entry["spec"]["argv"]]
    yield Finding("Kernelspec", bool(ours), ", ".join(ours) or "none is installed", "Run `zeish install`.")
