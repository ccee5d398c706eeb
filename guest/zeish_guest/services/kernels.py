"""The kernels: starting, waking, interrupting and stopping them. None starts unless the host asks."""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
import signal
import zlib
from typing import Any

from zeish_guest import local, wire
from zeish_guest.sandboxd import cgroups, contexts, kernelspecs, processes
from zeish_guest.sandboxd.calls import WAKE_HOOKS, Call, Refused, service
from zeish_guest.sandboxd.contexts import Context
from zeish_guest.sandboxd.kernel import Kernel
from zeish_guest.sandboxd.processes import defaults
from zeish_guest.sandboxd.requests import requests
from zeish_guest.services import workspace

_DYING_SECONDS = 30
_BUSY_SECONDS = 2
_ZONES = "/usr/share/zoneinfo"


@service("kernels.start")
def start(call: Call) -> dict[str, Any]:
    """Give a context a kernel unless it has one, and make the context unless it exists.

    `failed` is how a kernel ended that didn't start, and `lost` how the last one ended if no host has heard.
    """
    name, args = call.args["context"], call.args
    spec = kernelspecs.find(args["language"])
    if name not in contexts.by_id:
        cwd = args["cwd"] and processes.locate_folder(args["cwd"])
        contexts.by_id[name] = Context(args["language"], cwd)
    context = contexts.by_id[name]
    with context.changing:
        answer: dict[str, Any] = {"cwd": context.cwd or defaults.cwd, "new": not context.running}
        if not answer["new"]:
            return answer
        if (last := context.kernel) and last.closed.wait() and not last.reported:
            answer["lost"], last.reported = last.ending, True
        os.makedirs(answer["cwd"], exist_ok=True)
        kernel, template = Kernel(name, spec), args["template"]
        if kernel.start(
            context.cgroup, answer["cwd"], args["preload"], lambda: not call.ended, template=template
        ):
            context.kernel = kernel
        else:
            answer["failed"] = kernel.ending
    workspace.let_gates_be_renamed()
    if template:
        gc.freeze()
    return answer


@service("kernels.languages")
def languages(call: Call) -> dict[str, Any]:
    return {"items": kernelspecs.languages()}


def _stop(context: Context) -> None:
    context.cgroup.kill()
    with context.changing:
        context.cgroup.kill()  # a start may have been under way
        context.cgroup.wait_until_empty(_DYING_SECONDS)
        if context.kernel:
            context.kernel.signal(signal.SIGKILL)  # it may have left its cgroup
            context.kernel.closed.wait(_DYING_SECONDS)
        context.kernel = None


def _remove(name: str) -> None:
    if context := contexts.by_id.pop(name, None):
        _stop(context)
        context.cgroup.retire()


@service("kernels.stop")
def stop(call: Call) -> dict[str, Any]:
    """Kill a context's kernel and all that its kernels started. With `remove`, forget the context."""
    name = call.args["context"]
    if call.args["remove"]:
        _remove(name)
    elif name in contexts.by_id:
        _stop(contexts.by_id[name])
    return {}


@service("kernels.stop_all")
def stop_all(call: Call) -> dict[str, Any]:
    """Leave what a boot would: no context, no process of the user's, and nothing in shared memory."""
    cgroups.everything.kill()
    for name in list(contexts.by_id):
        _remove(name)
    cgroups.everything.wait_until_empty(_DYING_SECONDS)
    for entry in os.scandir("/dev/shm"):
        with contextlib.suppress(OSError):
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
    return {}


@service("wake")
def wake(call: Call) -> dict[str, Any]:
    """Take on a new owner's environment, and let go of the cell that a snapshot was taken in.

    `zone_files` has the host's time zone, for one that has no name or that the image lacks.
    """
    try:
        stale = [name for name in defaults.host_env if name not in call.args["env"]]
        env = defaults.host_env = call.args["env"]
        if (zone := call.args.get("zone_files", {}).get(env.get("TZ"))) and not os.path.exists(
            f"{_ZONES}/{env['TZ']}"
        ):
            with open(path := f"{local.RUN}/zone-{zlib.crc32(zone.encode()):08x}", "wb") as file:
                file.write(bytes.fromhex(zone))
            env["TZ"] = f":{path}"
        if call.args.get("cwd"):
            defaults.cwd = call.args["cwd"]
            processes.make_folder(defaults.cwd)
        for hook in WAKE_HOOKS:
            hook(call.args)
        return _wake_kernels({**call.args, "op": "wake", "unset": stale}, call.blobs)
    finally:
        requests.woke()


def _wake_kernels(args: dict[str, Any], blobs: list[bytes]) -> dict[str, Any]:
    answer: dict[str, Any] = {}
    listed = []
    for name, context in list(contexts.by_id.items()):
        kernel = context.running
        if kernel and kernel.has_agent and args["reason"] != "wake":  # from a sleep, which it must not notice
            with contextlib.suppress(OSError):  # it has just died, or will read this once it is less busy
                if name == wire.DEFAULT_CONTEXT:
                    answer = kernel.ask(args, blobs)[0]
                else:
                    kernel.ask(
                        {key: args.get(key) for key in ("op", "reason", "env", "unset", "stream")},
                        [],
                        _BUSY_SECONDS,
                    )
        elif kernel and not kernel.has_agent and name == wire.DEFAULT_CONTEXT:
            answer = {"debugging": False}  # or the host would ask a kernel that may never answer
        if (
            kernel
            and args["reason"] == "new"
            and (answer.pop("outdated", False) or kernel.started_otherwise())
        ):
            _stop(context)  # the template's, which has run no cell
            kernel = None
        cwd = context.cwd or defaults.cwd
        listed.append({"id": name, "language": context.language, "cwd": cwd, "running": bool(kernel)})
    return {**answer, "contexts": listed}


@service("variables")
def set_variables(call: Call) -> dict[str, Any]:
    """As a wake does, for those that have changed. The zone stays."""
    old, new = defaults.host_env, call.args["env"]
    new |= {name: old[name] for name in old.keys() & {"TZ"}}
    changed = {name: text for name, text in new.items() if old.get(name) != text}
    defaults.host_env = new
    for context in list(contexts.by_id.values()):
        if (kernel := context.running) and kernel.has_agent:
            with contextlib.suppress(OSError):  # it will read this once it is less busy
                kernel.ask(
                    {"op": "variables", "env": changed, "unset": [*old.keys() - new]}, [], _BUSY_SECONDS
                )
    return {}


@service("kernel.ask")
def ask(call: Call) -> None:
    kernel = contexts.running()
    if not kernel or not kernel.has_agent:
        raise Refused("No ipykernel is running.", "Unsupported")
    answer, blobs = kernel.ask(call.args, call.blobs)
    call.send(answer, *blobs)


@service("kernel.interrupt")
def interrupt(call: Call) -> dict[str, Any]:
    if kernel := contexts.running(call.args.get("context", wire.DEFAULT_CONTEXT)):
        kernel.interrupt()
    return {}
