"""Offers the workspace's calls, and the same for each volume that the last wake named."""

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
from zeish_guest.workspace import mounts, recovery, renames
from zeish_guest.workspace.calls import Calls
from zeish_guest.workspace.record import BARE, FOLDER
from zeish_guest.workspace.replica import Replica

_BUSY_SECONDS = 2
_starting = threading.Lock()
_started: list[Calls] = []
_volumes: dict[str, Calls] = {}
_unmounted: dict[str, str] = {}
"""Why each of the others couldn't be mounted. A wake that fails would be taken for its template's fault."""
_filtered: set[int] = set()


def _trees() -> list[Calls]:
    return [*_started, *_volumes.values()]


def _prepare() -> tuple[int, int]:
    """For any tree. Returns who owns what arrives with no owner."""
    if not os.path.isdir(BARE):
        os.mkdir(BARE)
        linux.bind("/", BARE)
    hub.no_files_to_send = lambda: all(calls.has_nothing_to_send() for calls in _trees())
    return processes.identify(defaults.user)[:2]


def start(*, booted: bool = True) -> Calls:
    with _starting:
        if not _started:
            replica = Replica(BARE, BARE + FOLDER, _prepare())
            recovery.take_up(replica, booted=booted)
            _started.append(Calls(replica, processes.environment()["HOME"]))
        return _started[0]


def is_started() -> bool:
    return bool(_started)


@on_wake
def _woke(args: dict[str, Any]) -> None:
    if os.path.exists(FOLDER):  # after a boot, placeholders would read as zeros
        start().replica.waiters.expect_host(bool(args.get("workspace")))
    wanted: dict[str, str] = args.get("volumes", {})
    for key in _volumes.keys() - wanted.keys():
        mounts.unmount(_volumes.pop(key).replica)
    mounts.delete_all_but(set(wanted))
    kernels = (context.running for context in list(contexts.by_id.values()) if args.get("cwd"))
    moving = {kernel.pid for kernel in kernels if kernel}
    for key in wanted.keys() - _volumes.keys():
        try:
            _volumes[key] = mounts.mount(key, wanted[key], _prepare(), moving)
        except OSError as error:
            _unmounted[key] = str(error.strerror)


def _has_gates() -> bool:
    return any(calls.replica.gates for calls in _trees())


def let_gates_be_renamed() -> None:
    """What sandboxd starts has its filter, but a kernel that is running or was forked needs its own."""
    if not _has_gates():
        return

    def stop_renames(pid: int, kernel: Kernel | None) -> None:
        with contextlib.suppress(OSError, Refused):
            fd = kernel.ask({"op": "stop_renames"}, [])[0]["fd"] if kernel else renames.stop_here()
            renames.serve(pid, fd, _has_gates)

    kernels = (context.running for context in list(contexts.by_id.values()))
    for kernel in (None, *(kernel for kernel in kernels if kernel and kernel.has_agent)):
        if (pid := kernel.pid if kernel else os.getpid()) not in _filtered:
            _filtered.add(pid)
            (asking := threading.Thread(target=stop_renames, args=(pid, kernel), daemon=True)).start()
            asking.join(_BUSY_SECONDS)


def _serve(name: str, of_volume: bool, call: Call) -> dict[str, Any] | None:
    if name == "find":
        kernel = contexts.running()
        call.args["cwd"] = os.readlink(f"/proc/{kernel.pid}/cwd") if kernel else defaults.cwd
    if of_volume and call.args["volume"] not in _volumes:
        raise Refused(_unmounted[call.args["volume"]], "NotMounted")
    calls = _volumes[call.args["volume"]] if of_volume else start()
    answer: dict[str, Any] | None = getattr(calls, f"do_{name}")(call)
    if name == "apply":
        let_gates_be_renamed()
    return answer


for _name in (name[3:] for name in vars(Calls) if name.startswith("do_")):
    service(f"tree.{_name}")(functools.partial(_serve, _name, False))
    service(f"volume.{_name}")(functools.partial(_serve, _name, True))


@service("tree.rehearse")
def rehearse(call: Call) -> dict[str, Any]:
    """In a spare: go once through what a first workspace takes, and keep no trace of it."""
    with tempfile.TemporaryDirectory(dir="/home") as folder:
        replica = Replica("", folder, (0, 0))
        replica.begin(f"{folder}/root", 0)
        with contextlib.closing(replica.changes) as changes, open(f"{folder}/root/file", "a"):
            changes.look()
    return {}
