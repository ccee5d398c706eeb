"""On Ubuntu, only a program whose AppArmor profile says so may use user namespaces. This gives one user one."""

import os
import shlex
from pathlib import Path

SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
FOLDER = Path("/usr/local/libexec/zeish")
PROFILE = Path("/etc/apparmor.d/zeish")
CURE = "Run `zeish install`, which offers an AppArmor profile that lets this user's machines have them."
# What the launcher starts inherits its profile.
_LAUNCHER = '#!/bin/sh\nexec "$@"'


def launcher() -> Path:
    return FOLDER / f"userns-{os.getuid()}"


def prefix() -> list[str]:
    """What goes before a command that makes a user namespace."""
    return [str(launcher())] if os.access(launcher(), os.X_OK) else []


def is_needed() -> bool:
    """Whether the host restricts user namespaces in this way, and the step hasn't been taken."""
    return SWITCH.exists() and SWITCH.read_text().strip() == "1" and not (prefix() and PROFILE.exists())


def command() -> str:
    """A shell command that installs the launcher, which only this user may run, and its profile."""
    profile = f"abi <abi/4.0>,\nprofile zeish {FOLDER}/userns-* flags=(unconfined) {{ userns, }}"
    sudo = "" if os.geteuid() == 0 else "sudo "

    def written(text: str, path: Path, options: str) -> str:
        lines = shlex.join(["printf", r"%s\n", *text.splitlines()])
        return f"{lines} | {sudo}install -D {options} /dev/stdin {path}"

    return " &&\n  ".join(
        [
            written(profile, PROFILE, "-m 644"),
            f"{sudo}apparmor_parser -r {PROFILE}",
            written(_LAUNCHER, launcher(), f"-m 500 -o {os.getuid()}"),
        ]
    )
