"""Starting the user's processes, with none of sandboxd's privileges, and reaping every process that ends."""

from __future__ import annotations

import contextlib
import fcntl
import grp
import os
import pwd
import stat
import subprocess
import termios
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from zeish_guest import paths
from zeish_guest.sandboxd.calls import Refused
from zeish_guest.sandboxd.cgroups import Cgroup

OnExit = Callable[[int], object]
"""Takes an exit status, or the negative number of a signal. It runs on the reaper's thread."""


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


def environment(user: str | None = None, *, from_host: bool = True) -> dict[str, str]:
    """The variables that a new process gets."""
    uid, _, home = identify(defaults.user if user is None else user)
    name = _name_of(uid)
    own = {"HOME": home, "USER": name, "LOGNAME": name}
    base = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
    env = {**base, **own, **defaults.image_env, **(defaults.host_env if from_host else {})}
    # A HOME that the image or the host sets is meant for the image's user.
    return env if user is None or uid == identify(defaults.user)[0] else {**env, **own}


def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def locate(path: str, user: str | None = None, *, creating: bool = False) -> str:
    """The absolute path that a word of this user's command would stand for."""
    if path == "~" or path.startswith("~/"):
        path = environment(user)["HOME"] + path[1:]
    return paths.resolve(os.path.expanduser(path), defaults.cwd, creating=creating)


def locate_folder(path: str, user: str | None = None) -> str:
    """The same for a `cwd`."""
    with contextlib.suppress(OSError):
        if os.path.isdir(path := locate(path, user)):
            return path
    raise Refused(f"{path} is no folder: make it, or give another `cwd`.", "ValueError")


def spawn(
    argv: Sequence[str],
    cgroup: Cgroup | None,
    *,
    env: dict[str, str] | None = None,
    user: str | None = None,
    cwd: str | None = None,
    on_exit: OnExit | None = None,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """Start a process as the user, in a session of its own. `env` is all of its variables; `options` are Popen's."""
    uid, gid, _ = identify(defaults.user if user is None else user)
    groups = os.getgrouplist(_name_of(uid), gid)

    def step_down() -> None:
        if cgroup:
            cgroup.add(0)
        os.setpriority(os.PRIO_PROCESS, 0, 0)
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"0")
        for fd in (0, 1, 2):
            if stat.S_ISFIFO(os.fstat(fd).st_mode):  # or only root could open /dev/stdout
                os.fchown(fd, uid, gid)
        if os.isatty(0):
            os.fchown(0, uid, gid)
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)

    options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
    env = environment(user) if env is None else env
    return spawn_helper(argv, on_exit, env=env, cwd=cwd or defaults.cwd, preexec_fn=step_down, **options)


def spawn_helper(
    argv: Sequence[str], on_exit: OnExit | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start a process with sandboxd's own privileges."""
    with _children_lock:
        process = subprocess.Popen(argv, **options)
        _children[process.pid] = process, on_exit
    return process


def adopt(start: Callable[[], int], on_exit: OnExit) -> int:
    """Watch the orphan that `start` has another process make, and whose id it returns."""
    with _children_lock:
        pid = start()
        _children[pid] = None, on_exit
    return pid


_children: dict[int, tuple[subprocess.Popen[bytes] | None, OnExit | None]] = {}
_children_lock = threading.Lock()  # held from a child's start until it is listed


def start_reaping() -> None:
    threading.Thread(target=_reap, daemon=True).start()


def _reap() -> NoReturn:
    """Process 1 gets every orphan. A child of our own is left to its Popen, which would lose the status."""
    while True:
        try:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        except ChildProcessError:
            time.sleep(0.1)
            continue
        assert ended
        with _children_lock:
            process, on_exit = _children.pop(ended.si_pid, (None, None))
        if process and process.returncode is None:
            process.wait()
        else:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(ended.si_pid, os.WNOHANG)
        if on_exit:
            on_exit(ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)
