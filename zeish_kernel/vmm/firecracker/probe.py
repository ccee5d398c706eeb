"""Whether Firecracker works on this host. That /dev/kvm opens proves nothing, so a guest is really run.

Every kernel start asks. The kept answer takes a few `stat` calls and one small read, and nothing heavy is
imported for it.
"""

from __future__ import annotations

import json
import os
import sys
import time
import zlib
from dataclasses import asdict
from pathlib import Path

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError, ZeishError
from zeish_kernel.store.records import Vmm
from zeish_kernel.vmm.provider import Verdict

KVM = "/dev/kvm"
CPUINFO = "/proc/cpuinfo"
# A failed download or a slow boot may be the moment's fault and not the host's.
RETRY_SECONDS = 600
_KEEP_SECONDS = 30 * 24 * 3600
_HARDWARE_CURE = (
    "use a bare-metal host, or turn on virtualization in its firmware or nested virtualization in its cloud"
)


async def probe(home: Home, progress: Progress, *, fresh: bool = False) -> Verdict:
    """The kept answer if nothing that bears on it has changed, else a new one. `fresh` always asks anew."""
    if not fresh and (kept := _recall(home)):
        return kept
    if refusal := _device_refusal():
        return refusal

    import asyncio

    from zeish_kernel.base.locks import try_lock

    lock = os.open(home.folder("probe"), os.O_RDONLY)
    try:
        while not try_lock(lock):
            await asyncio.sleep(0.1)
        if not fresh and (kept := _recall(home)):
            return kept
        verdict, lasting = await _examine(home, progress)
        _remember(home, verdict, lasting)
        return verdict
    finally:
        os.close(lock)


def _device_refusal() -> Verdict | None:
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return Verdict(None, "this host isn't Linux on x86-64", "connect to a server on one that is")
    if not os.path.exists(KVM):
        cure = f"load kvm_intel or kvm_amd, or in a container pass the device in with `--device {KVM}`"
        return Verdict(None, f"this host has no {KVM}", cure if _has_extensions() else _HARDWARE_CURE)
    try:
        os.close(os.open(KVM, os.O_RDWR))
    except OSError as error:
        cure = f"join the group that owns {KVM} (`sudo usermod -aG kvm $USER`), and log in again"
        reason = f"this user can't open {KVM} ({error.strerror})"
        return Verdict(None, reason, cure if _has_extensions() else _HARDWARE_CURE)
    return None


def _has_extensions() -> bool:
    with open(CPUINFO) as cpuinfo:
        flags = next((line for line in cpuinfo if line.startswith("flags")), "")
    return not {"vmx", "svm"}.isdisjoint(flags.split())


async def _examine(home: Home, progress: Progress) -> tuple[Verdict, bool]:
    """The verdict, and whether it holds for as long as the host stays the same."""
    import asyncio

    from zeish_kernel.images import linux
    from zeish_kernel.vmm.firecracker import programs, trial

    # Without the CPU's extensions /dev/kvm is a software one, such as PVM, which can't run a stock kernel.
    # That isn't worth a download, though a Firecracker that is already here gets its chance.
    hardware = _has_extensions()
    software = f"{KVM} isn't backed by hardware virtualization (the CPU shows neither vmx nor svm)"
    try:
        vmm = await asyncio.to_thread(programs.find, home, progress, download=hardware)
    except HostError as error:
        if not hardware:
            return Verdict(None, software, _HARDWARE_CURE), True
        return Verdict(None, error.cause, error.cure), False
    # A failure to fetch Linux says nothing of Firecracker, and stops every other VMM too.
    kernel = await asyncio.to_thread(linux.ensure, home, progress)
    progress(f"Trying Firecracker {vmm.version} on this host")
    # Where a yes is likely, a busy host gets longer: a wrong no would cost its user the hardware boundary.
    seconds = patience(40 if hardware else 10)
    try:
        await trial.run(vmm, kernel, home, seconds)
    except (ZeishError, OSError) as error:
        cause = error.cause if isinstance(error, ZeishError) else str(error)
        if not hardware:
            return Verdict(None, f"{software}, and {cause}", _HARDWARE_CURE), True
        if isinstance(error, HostError) and error.cure:
            return Verdict(None, cause, error.cure), False
        cure = "stop any other hypervisor, look for KVM in `dmesg`, and try again with `zeish doctor`"
        if isinstance(error, TimeoutError):
            cure = "if this host is only slow or busy, set ZEISH_PATIENCE=5 and try again with `zeish doctor`"
        return Verdict(None, cause, cure), False
    return Verdict(vmm, f"a probe guest booted, was saved and was loaded on Firecracker {vmm.version}"), True


def _key(home: Home) -> str:
    """All that would change the answer. The boot's id stands for the CPU, the kernel and its modules."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        boot = ""
    on_path = (os.path.join(folder, "firecracker") for folder in os.get_exec_path())
    program = next((os.path.realpath(path) for path in on_path if os.access(path, os.X_OK)), "")
    files = [__file__, program, *map(str, home.path.glob("firecracker/*/firecracker"))]
    device = os.access(KVM, os.R_OK | os.W_OK)
    return repr((boot, os.getuid(), device, os.environ.get("ZEISH_PATIENCE"), sorted(map(_stamp, files))))


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns}"


def _note(home: Home, key: str) -> Path:
    # One file a key, since several hosts may share a home.
    return home.path / "probe" / f"{zlib.crc32(os.fsencode(key)):08x}.json"


def _recall(home: Home) -> Verdict | None:
    key = _key(home)
    try:
        note = json.loads(_note(home, key).read_bytes())
        if note["key"] != key or not (note["lasting"] or 0 <= time.time() - note["time"] < RETRY_SECONDS):
            return None
        return Verdict(Vmm(**note["vmm"]) if note["vmm"] else None, note["reason"], note["cure"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _remember(home: Home, verdict: Verdict, lasting: bool) -> None:
    key = _key(home)
    note = _note(home, key)
    draft = note.with_suffix(".draft")
    try:
        for old in note.parent.glob("*.json"):
            if time.time() - old.stat().st_mtime > _KEEP_SECONDS:
                old.unlink()
        draft.write_text(json.dumps({"key": key, "time": time.time(), "lasting": lasting, **asdict(verdict)}))
        draft.replace(note)
    except OSError:
        # On a full disk the answer still stands. The next start finds it again.
        draft.unlink(missing_ok=True)
