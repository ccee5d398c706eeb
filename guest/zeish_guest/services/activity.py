"""Whether anything of the user's might still act. If not, only the host can set the machine going again.

A thread that waits with no deadline can be woken only by another thread, a process, a timer, a connection or a watch
on files. So this looks for each of those, and needs to know no library's idle workers.
"""

from __future__ import annotations

import contextlib
import glob
import os
import time
from typing import Any

from zeish_guest.sandboxd import cgroups, contexts
from zeish_guest.sandboxd.calls import Call, Refused, hub, service
from zeish_guest.sandboxd.kernel import Kernel
from zeish_guest.services import workspace

_READ, _POLL, _SELECT, _PAUSE, _ACCEPT, _RECVFROM, _FUTEX, _EPOLL_WAIT = 0, 7, 23, 34, 43, 45, 202, 232
_PSELECT, _PPOLL, _EPOLL_PWAIT, _ACCEPT4 = 270, 271, 281, 288
_NEVER = 0xFFFFFFFF
_DEADLINES = {
    **dict.fromkeys((_READ, _PAUSE, _ACCEPT, _RECVFROM, _ACCEPT4), None),
    _POLL: (2, _NEVER),
    _EPOLL_WAIT: (3, _NEVER),
    _EPOLL_PWAIT: (3, _NEVER),
    _FUTEX: (3, 0),
    _SELECT: (4, 0),
    _PSELECT: (4, 0),
    _PPOLL: (2, 0),
}
"""By system call that may wait for ever: which argument is its deadline, and that one's value for none."""
_ALARMS = {"anon_inode:[timerfd]": "a timer", "anon_inode:inotify": "a watch on files"}
_HUNG_UP = ("07", "08")
_AGENT_SECONDS = 2
_LOOK_SECONDS = 0.1


def _read(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()


def _waits_for_ever(task: str) -> bool:
    number, *arguments = _read(f"{task}/syscall").split()
    if not number.isdecimal() or int(number) not in _DEADLINES:
        return False
    deadline = _DEADLINES[int(number)]
    return not deadline or int(arguments[deadline[0]], 16) & _NEVER == deadline[1]


def _connections() -> set[str]:
    """Listening and datagram sockets count, as descriptors' links name them."""
    found = set()
    for table in glob.glob("/proc/net/tcp*") + glob.glob("/proc/net/udp*"):
        rows = (line.split() for line in _read(table).splitlines()[1:])
        found |= {f"socket:[{row[9]}]" for row in rows if "udp" in table or row[3] not in _HUNG_UP}
    return found


def _in_kernel(kernel: Kernel) -> str:
    if not kernel.has_agent:
        return "a kernel that isn't Python"
    own = kernel.ask({"op": "own"}, [], _AGENT_SECONDS)[0]
    if own["alarm"] or _read(f"/proc/{kernel.pid}/timers"):
        return "a timer"
    alarms = _ALARMS | dict.fromkeys(_connections() - set(own["sockets"]), "a connection")
    for descriptor in glob.glob(f"/proc/{kernel.pid}/fd/*"):
        if found := alarms.get(os.readlink(descriptor)):
            return found
    tasks = {f"/proc/{kernel.pid}/task/{thread}" for thread in os.listdir(f"/proc/{kernel.pid}/task")}
    tasks -= {f"/proc/{kernel.pid}/task/{thread}" for thread in own["threads"]}
    # Two that take turns could each be seen waiting.
    before = {task: _read(f"{task}/status") for task in tasks}
    time.sleep(_LOOK_SECONDS)
    for task, status in before.items():
        switches = (text.partition("voluntary")[2] for text in (status, _read(f"{task}/status")))
        if not _waits_for_ever(task) or len(set(switches)) > 1:
            return "a timer" if task.endswith(f"/{kernel.pid}") else "a thread"
    return ""


def _find() -> str:
    kernels = {kernel.pid: kernel for one in list(contexts.by_id.values()) if (kernel := one.running)}
    for group in glob.glob(f"{cgroups.everything.path}/*/"):
        for pid in set(cgroups.Cgroup(group).members()) - kernels.keys():
            # multiprocessing's and joblib's stays for good, and only cleans up after its parent.
            if "resource_tracker" not in _read(f"/proc/{pid}/cmdline"):
                return f"the process {_read(f'/proc/{pid}/comm').strip()}"
    if workspace.is_started() and not hub.no_files_to_send():
        return "files that aren't out yet"
    return next(filter(None, map(_in_kernel, kernels.values())), "")


@service("activity")
def activity(call: Call) -> dict[str, Any]:
    """`by` names one such thing."""
    with contextlib.suppress(OSError, Refused):
        return {"by": _find()}
    return {"by": "a thread"}  # something has just ended, or holds Python's lock
