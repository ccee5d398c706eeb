"""The command line that puts a program in a jail."""

import os
from collections.abc import Iterator
from pathlib import Path

from zeish_kernel.base import apparmor, landlock
from zeish_kernel.base.programs import which
from zeish_kernel.vmm import layout

INSIDE = "/vm"
"""Where the jail has the machine's folder."""
TUN = "/dev/net/tun"

_NAMESPACES = [
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--as-pid-1", "--die-with-parent", "--cap-drop", "ALL", "--hostname", "zeish"),
]
# The tap outlives `ip`, and its owner can open it with no capability. It has no address.
_ADD_TAP = f'"$0" tuntap add {layout.TAP} mode tap user 0'
# A VMM may hold the guest to the MTU that it finds. This is the one that the guest and the gateway set.
_RAISE_TAP = f'"$0" link set {layout.TAP} mtu 9000 up'
# Root's VMM could write to /proc/sys with no capability.
PROC = ("--proc", "/proc", "--remount-ro", "/proc")


def namespaces(*, tap: bool, tap_up: bool = False) -> list[str]:
    """The start of the command. With a tap, the network belongs to a user namespace above the jail's."""
    bwrap = [which("bwrap") or "bwrap", *_NAMESPACES]
    if not tap:
        return [*apparmor.prefix(), *bwrap, "--unshare-net"]
    outer = [*apparmor.prefix(), which("unshare") or "unshare", "--map-root-user", "--net"]
    # In a subshell, since dash unblocks all signals once it has started a program.
    script = f'({" && ".join([_ADD_TAP, *[_RAISE_TAP] * tap_up])}) && exec "$@"'
    return [*outer, "/bin/sh", "-c", script, which("ip") or "ip", *bwrap, "--dev-bind", TUN, TUN]


def system() -> Iterator[str]:
    """The host's programs and libraries, and three harmless devices."""
    for path in landlock.SYSTEM:
        if os.path.islink(path):
            yield from ("--symlink", os.readlink(path), path)
        elif os.path.exists(path):
            yield from ("--ro-bind", path, path)
    for device in landlock.DEVICES:
        yield from ("--dev-bind", device, device)


def _also_read(folder: Path, program: str) -> Iterator[Path]:
    """What a VMM reads besides the system and its folder: its program's files, and memory that had no room there."""
    yield from map(Path, landlock.program_files(program))
    if (memory := folder / layout.MEMORY).is_symlink():
        yield memory.readlink()


def without_namespaces(folder: Path, program: str, seccomp: bytes, *, kvm: bool) -> list[str]:
    """The whole start of the command, on a host that forbids them."""
    read = [str(path) for path in ((folder / "shared").resolve(), *_also_read(folder, program))]
    return landlock.command(read=read, write=[str(folder), *["/dev/kvm"] * kvm], seccomp=seccomp)


def files(folder: Path, program: str, *, kvm: bool, proc: bool) -> Iterator[str]:
    """What one VMM sees besides: its program, its folder, and `shared` in it read-only."""
    for path in _also_read(folder, program):
        yield from ("--ro-bind-try", str(path), str(path))
    yield from ("--bind", str(folder), INSIDE, "--ro-bind", str(folder / "shared"), f"{INSIDE}/shared")
    if kvm:
        yield from ("--dev-bind-try", "/dev/kvm", "/dev/kvm")
    if proc:
        yield from PROC
    yield from ("--remount-ro", "/", "--chdir", INSIDE)
