"""The machine as a whole: its defaults, its clock, its disk and its load."""

from __future__ import annotations

import contextlib
import os
import pwd
import time
from typing import Any

from zeish_guest import linux
from zeish_guest.sandboxd.calls import Call, service
from zeish_guest.sandboxd.processes import defaults
from zeish_guest.services import free_disk, lookups


@service("configure")
def configure(call: Call) -> dict[str, Any]:
    """After a boot: the image's own variables, and its user."""
    defaults.image_env, defaults.user = call.args["env"], call.args["user"]
    _give_homes()
    free_disk.begin()
    lookups.begin()
    return {}


def _give_homes() -> None:
    """In an image that 0.1.0 built, every new folder is root's."""
    for account in pwd.getpwall():
        with contextlib.suppress(OSError):
            if account.pw_dir == f"/home/{account.pw_name}" and not os.stat(account.pw_dir).st_uid:
                os.chown(account.pw_dir, account.pw_uid, account.pw_gid)


@service("clock")
def clock(call: Call) -> dict[str, Any]:
    time.clock_settime(time.CLOCK_REALTIME, call.args["time"])
    return {}


@service("sync")
def sync(call: Call) -> dict[str, Any]:
    """Make the disk whole without the memory, so that a snapshot's files can be read by themselves."""
    os.sync()
    return {"write_failed": linux.writeback_failed(free_disk.DISK), "freed": free_disk.after_sync()}


@service("usage")
def usage(call: Call) -> dict[str, Any]:
    with open("/proc/meminfo") as meminfo:
        memory = {line.partition(":")[0]: int(line.split()[1]) << 10 for line in meminfo}
    with open("/proc/stat") as stat:
        ticks = [int(word) for word in stat.readline().split()[1:9]]
    disk = os.statvfs("/")
    return {
        "memory_used": memory["MemTotal"] - memory["MemAvailable"],
        "memory_total": memory["MemTotal"],
        "memory_cached": memory["Cached"],
        "disk_used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
        "disk_total": disk.f_blocks * disk.f_frsize,
        "disk_free": disk.f_bavail * disk.f_frsize,
        "cpu_ticks": sum(ticks),
        "cpu_idle_ticks": ticks[3] + ticks[4],
    }
