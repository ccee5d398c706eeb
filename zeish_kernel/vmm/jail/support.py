"""Whether this host can give a VMM a jail, and a tap in it. Only a trial can tell."""

from __future__ import annotations

import contextlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.base import apparmor, landlock
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.programs import which
from zeish_kernel.vmm.jail import command

# Each switch, the value that forbids user namespaces, and one that allows them.
_SWITCHES = (
    ("kernel/unprivileged_userns_clone", "0", "1"),
    ("user/max_user_namespaces", "0", "16384"),
)
_PROGRAMS = {"bwrap": "bubblewrap", "unshare": "util-linux", "ip": "iproute2"}


@dataclass(frozen=True)
class Lack:
    cause: str
    """A clause that can follow "because"."""
    cure: str


@dataclass(frozen=True)
class Support:
    no_namespaces: Lack | None = None
    no_tap: Lack | None = None
    no_proc: Lack | None = None
    """The jail can't have a /proc, as where a container covers parts of its own."""
    has_landlock: bool = False
    """It makes the jail where there are no namespaces."""

    @property
    def no_jail(self) -> Lack | None:
        return None if self.has_landlock else self.no_namespaces

    @property
    def jail(self) -> str:
        """What it is made of, in words."""
        if not (lack := self.no_namespaces):
            return "bubblewrap and seccomp"
        return f"{'Landlock and seccomp' if self.has_landlock else 'none'}, because {lack.cause}"

    @property
    def devices(self) -> tuple[str, ...]:
        """A new machine's. The card doesn't depend on the policy, so one template serves all."""
        return ("image", "disk", "link", *(() if self.no_tap else ("net",)))


_known: dict[str, Support] = {}


def find() -> Support:
    """What this host gives. It is tried again when something that bears on it has changed."""
    if (key := _circumstances()) not in _known:
        _known[key] = trial()
    return _known[key]


def trial() -> Support:
    if lack := missing("bwrap", _PROGRAMS["bwrap"]):
        return Support(lack, lack, has_landlock=landlock.is_usable())
    no_tap = missing("unshare", _PROGRAMS["unshare"]) or missing("ip", _PROGRAMS["ip"]) or _no_tun()
    if not no_tap and not _attempt(tap=True, proc=True):
        return Support()
    if said := _attempt(tap=False, proc=False):
        lack = Lack(f"this host forbids user namespaces ({said})", _namespace_cure())
        return Support(lack, lack, has_landlock=landlock.is_usable())
    if not no_tap and (said := _attempt(tap=True, proc=False)):
        no_tap = Lack(f"a tap can't be made in a user namespace ({said})", _namespace_cure())
    if said := _attempt(tap=False, proc=True):
        cure = (
            "Start the container with all of /proc uncovered: `--security-opt 'unmask=/proc/*'` for Podman."
        )
        return Support(None, no_tap, Lack(f"it can't mount a /proc ({said})", cure))
    return Support(None, no_tap)


def missing(program: str, package: str) -> Lack | None:
    return None if which(program) else Lack(f"this host has no {program}", f"Install {package}.")


def _no_tun() -> Lack | None:
    try:
        os.close(os.open(command.TUN, os.O_RDWR))
    except OSError as error:
        return Lack(
            f"this user can't open {command.TUN} ({error.strerror})",
            f"Run `sudo modprobe tun && sudo chmod 666 {command.TUN}`, or pass that device into the container.",
        )
    return None


def _attempt(*, tap: bool, proc: bool) -> str:
    """Why an empty jail fails, if it does."""
    argv = [
        *command.namespaces(tap=tap),
        *command.system(),
        *(command.PROC if proc else ()),
        "/bin/sh",
        "-c",
        ":",
    ]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=patience(30))
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)[-160:]
    said = " ".join(done.stderr.decode(errors="replace").split())[:160]
    return (said or f"status {done.returncode}") if done.returncode else ""


def _switch(name: str) -> str:
    try:
        return Path("/proc/sys", name).read_text().strip()
    except OSError:
        return ""


def _namespace_cure() -> str:
    if apparmor.is_needed():
        return apparmor.CURE
    for name, closed, opened in _SWITCHES:
        if _switch(name) == closed:
            line = f"{name.replace('/', '.')}={opened}"
            return f"Run `sudo sysctl {line}`, and keep that line in /etc/sysctl.d/60-zeish.conf."
    return (
        "Allow this user to make user namespaces. In a container, its seccomp and AppArmor profiles decide."
    )


def _circumstances() -> str:
    facts: list[object] = [os.getuid(), _no_tun(), apparmor.is_needed()]
    facts += [_switch(name) for name, _, _ in _SWITCHES]
    facts += [which(program) for program in _PROGRAMS]
    for path in ("/proc/self/ns/user", "/proc/self/ns/mnt"):
        with contextlib.suppress(OSError):
            facts.append(os.readlink(path))
    with contextlib.suppress(OSError):
        facts += [line for line in Path("/proc/self/status").read_text().split("\n") if "Seccomp" in line]
    return repr(facts)
