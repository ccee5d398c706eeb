"""A volume's tree in this machine. It lies in a folder of ours, and is bound to the path that the sandbox chose.

Being a mount, it hides what lay at that path, can't be moved away, and lets no placeholder be renamed out of it.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Container

from zeish_guest import linux
from zeish_guest.workspace import recovery
from zeish_guest.workspace.calls import Calls
from zeish_guest.workspace.record import BARE
from zeish_guest.workspace.replica import Replica
from zeish_guest.workspace.tree import within

FOLDER = "/var/lib/zeish/volumes"
_DETACH = 2


def _user_of(root: str, moving: Container[int]) -> str:
    """A process that would go on writing where a mount at `root` would hide it. Those `moving` get another folder."""
    for link in (*glob.glob("/proc/[0-9]*/cwd"), *glob.glob("/proc/[0-9]*/fd/*")):
        pid = int(link.split("/")[2])
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as name:
            if within(os.readlink(link), root) and not (pid in moving and link.endswith("cwd")):
                return name.read().strip()
    return ""


def mount(key: str, path: str, owner: tuple[int, int], moving: Container[int] = ()) -> Calls:
    """After a boot it goes on from what the disk has under that key."""
    root, pythons = os.path.realpath(path), (sys.executable, os.__file__, f"{sys.prefix}/lib")
    if any(within(os.path.realpath(one), root) for one in pythons):
        raise OSError(errno.EBUSY, "the machine's Python is there")
    if os.path.isdir(root) and (name := _user_of(root, moving)):
        raise OSError(errno.EBUSY, f"`{name}` is running there, and its writes would miss the volume")
    replica = Replica(f"{BARE}{FOLDER}/{key}/tree", f"{BARE}{FOLDER}/{key}/own", owner, is_volume=True)
    recovery.take_up(replica, booted=True)
    if not replica.record.facts:
        replica.begin(root, 0)
        os.chmod(replica.bare + replica.root, 0o777)
    os.makedirs(replica.root, exist_ok=True)
    linux.bind(f"{FOLDER}/{key}/tree{replica.root}", replica.root)
    return Calls(replica, "")


def unmount(replica: Replica) -> None:
    replica.waiters.expect_host(False)
    with replica.lock:
        for path in list(replica.gates):
            replica.lift(path)
        replica.changes.close()
    with contextlib.suppress(OSError):  # the user has unmounted it
        linux.call("umount2", replica.root, _DETACH)


def delete_all_but(keys: set[str]) -> None:
    """Their keys are free at once, though their files take longer."""
    for name in set(os.listdir(FOLDER)) - keys if os.path.isdir(FOLDER) else ():
        os.rename(f"{FOLDER}/{name}", gone := tempfile.mkdtemp(dir=FOLDER))
        threading.Thread(target=shutil.rmtree, args=(gone, True), daemon=True).start()
