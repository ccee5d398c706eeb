"""Starting the user's processes, with the user's environment and none of sandboxd's privileges."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Defaults:
    """What a new process gets unless its caller says otherwise."""

    image_env: dict[str, str] = field(default_factory=dict)
    host_env: dict[str, str] = field(default_factory=dict)
    """The variables of the last wake."""
    user: str = ""
    cwd: str = "/home/user"


defaults = Defaults()


def identify(user: str) -> tuple[int, int, str]:
    """The uid, gid and home of a name, a uid, or either with `:group`."""
    name, _, group = (user or "0").partition(":")
    uid, gid, home = int(name) if name.isdigit() else -1, 0, "/root" if name == "0" else "/home/user"
    try:
        entry = pwd.getpwuid(uid) if name.isdigit() else pwd.getpwnam(name)
        uid, gid, home = entry.pw_uid, entry.pw_gid, entry.pw_dir
    except KeyError:
        if uid < 0:
            raise LookupError(f"The image has no user {name!r}.") from None
    if group:
        gid = int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    return uid, gid, home


def make_folder(path: str) -> None:
    """Make a folder that the image's user can write to."""
    os.makedirs(path, exist_ok=True)
    uid, gid, _ = identify(defaults.user)
    if uid and os.stat(path).st_uid != uid:
        os.chown(path, uid, gid)


def spawn(
    argv: Sequence[str],
    *,
    env: dict[str, str] | None = None,
    user: str | None = None,
    cwd: str | None = None,
    **streams: Any,
) -> subprocess.Popen[bytes]:
    """Start a process in a session of its own. `streams` are Popen's stdin, stdout and stderr."""
    uid, gid, home = identify(defaults.user if user is None else user)

    def step_down() -> None:
        os.setpriority(os.PRIO_PROCESS, 0, 0)
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"0")
        os.setgid(gid)
        os.setuid(uid)

    base = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
    return subprocess.Popen(
        argv,
        env={**base, "HOME": home, **defaults.image_env, **defaults.host_env, **(env or {})},
        cwd=cwd or defaults.cwd,
        preexec_fn=step_down,
        start_new_session=True,
        **{"stdin": subprocess.DEVNULL, **streams},
    )
