"""Offers the workspace's calls."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import threading
from typing import Any

from zeish_guest import linux
from zeish_guest.sandboxd import contexts, processes
from zeish_guest.sandboxd.calls import Call, Refused, hub, on_wake, service
from zeish_guest.sandboxd.kernel import Kernel
from zeish_guest.sandboxd.processes import defaults
from zeish_guest.workspace import recovery, renames
from zeish_guest.workspace.calls import Calls
from zeish_guest.workspace.record import BARE, FOLDER
from zeish_guest.workspace.replica import Replica
from zeish_guest.workspace.waiters import waiters

_BUSY_SECONDS = 2
_starting = threading.Lock()
_started: list[Calls] = []
_filtered: set[int] = set()


def start(*, booted: bool = True) -> Calls:
    with _starting:
        if not _started:
            if not os.path.isdir(BARE):
                os.mkdir(BARE)
                linux.bind("/", BARE)
            replica = Replica(BARE, FOLDER, processes.identify(defaults.user)[:2])
            recovery.take_up(replica, booted=booted)
            _started.append(Calls(replica, processes.environment()["HOME"]))
            hub.no_files_to_send = _started[0].has_nothing_to_send
        return _started[0]


def is_started() -> bool:
    return bool(_started)


@on_wake
def _woke(args: dict[str, Any]) -> None:
    waiters.expect_host(bool(args.get("workspace")))
    if os.path.exists(FOLDER):  # after a boot, placeholders would read as zeros
        start()


def let_gates_be_renamed() -> None:
    """What sandboxd starts has its filter, but a kernel that is running or was forked needs its own."""
    if not (gates := _started and _started[0].replica.gates):
        return

    def stop_renames(pid: int, kernel: Kernel | None) -> None:
        with contextlib.suppress(OSError, Refused):
            fd = kernel.ask({"op": "stop_renames"}, [])[0]["fd"] if kernel else renames.stop_here()
            renames.serve(pid, fd, lambda: gates)

    kernels = (context.running for context in list(contexts.by_id.values()))
    for kernel in (None, *(kernel for kernel in kernels if kernel and kernel.has_agent)):
        if (pid := kernel.pid if kernel else os.getpid()) not in _filtered:
            _filtered.add(pid)
            (asking := threading.Thread(target=stop_renames, args=(pid, kernel), daemon=True)).start()
            asking.join(_BUSY_SECONDS)


def _serve(name: str, call: Call) -> dict[str, Any] | None:
    if name == "find":
        kernel = contexts.running()
        call.args["cwd"] = os.readlink(f"/proc/{kernel.pid}/cwd") if kernel else defaults.cwd
    answer: dict[str, Any] | None = getattr(start(), f"do_{name}")(call)
    if name == "apply":
        let_gates_be_renamed()
    return answer


for _name in (name[3:] for name in vars(Calls) if name.startswith("do_")):
    service(f"tree.{_name}")(functools.partial(_serve, _name))


@service("tree.rehearse")
def rehearse(call: Call) -> dict[str, Any]:
    """In a spare: go once through what a first workspace takes, and keep no trace of it."""
    with tempfile.TemporaryDirectory(dir="/home") as folder:
        replica = Replica("", folder, (0, 0))
        replica.begin(f"{folder}/root", 0)
        with contextlib.closing(replica.changes) as changes, open(f"{folder}/root/file", "a"):
            changes.look()
    return {}
