"""The ipykernel process: starting it, waking it, interrupting it, and saying why it ended."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any

from zeish_guest import local
from zeish_guest.sandboxd import bridge, processes
from zeish_guest.sandboxd.calls import WAKE_HOOKS, Call, Refused, service
from zeish_guest.sandboxd.processes import defaults
from zeish_guest.sandboxd.requests import requests

_LAUNCH = f"import sys; sys.path[0] = {local.CODE!r}; from zeish_guest.shell.launch import main; main()"
_kernel: subprocess.Popen[bytes] | None = None
_log = b""
_agent: socket.socket | None = None
_agent_turn = threading.Lock()


def _oom_kills() -> int:
    with open("/proc/vmstat") as vmstat:
        return next(int(line.split()[1]) for line in vmstat if line.startswith("oom_kill "))


def _keep_log(kernel: subprocess.Popen[bytes]) -> None:
    """ipykernel copies what subprocesses print to its own output, so only the end of that is kept."""
    global _log
    assert kernel.stdout
    while piece := os.read(kernel.stdout.fileno(), 1 << 16):
        _log = (_log + piece)[-2000:]


def _watch(kernel: subprocess.Popen[bytes]) -> None:
    code = kernel.wait()
    time.sleep(0.05)  # for its last messages to pass the bridge
    out_of_memory = code == -signal.SIGKILL and _oom_kills() > 0
    log = _log.decode(errors="replace")
    requests.tell({"op": "exited", "code": code, "out_of_memory": out_of_memory, "log": log})


@service("kernel.start")
def start(call: Call) -> dict[str, Any]:
    global _kernel
    defaults.image_env, defaults.user = call.args["env"], call.args["user"]
    defaults.host_env = call.args["host_env"]
    for folder in (os.path.dirname(local.CONNECTION_FILE), defaults.cwd):
        processes.make_folder(folder)
    ports = {f"{name}_port": port for name, port in bridge.PORTS.items()}
    with open(local.CONNECTION_FILE, "w") as file:
        # No key: these sockets are files inside the guest, and the host signs what leaves it.
        json.dump({"transport": "ipc", "ip": bridge.ADDRESS, "key": "", **ports}, file)
    argv = [sys.executable, "-Xfrozen_modules=off", "-c", _LAUNCH, *call.args["preload"]]
    kernel = _kernel = processes.spawn(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    threading.Thread(target=_keep_log, args=(kernel,), daemon=True).start()
    while not os.path.exists(local.AGENT):
        if kernel.poll() is not None:
            time.sleep(0.1)
            raise Refused(f"ipykernel ended as it started: {_log.decode(errors='replace')}")
        time.sleep(0.1)
    threading.Thread(target=_watch, args=(kernel,), daemon=True).start()
    time.sleep(0.2)  # the bridge's sockets try to connect every 0.1 s, and iopub drops until they have
    gc.freeze()
    return {}


def _ask_agent(data: dict[str, Any], blobs: list[bytes]) -> local.Message:
    """The connection is kept, so that a machine that has just woken needn't make one."""
    global _agent
    with _agent_turn:
        connection, _agent = _agent or local.connect(local.AGENT), None
        local.send(connection, data, *blobs)
        answer, blobs = local.receive(connection)
        _agent = connection
    if "error" in answer:
        raise Refused(answer["error"], answer["kind"])
    return answer, blobs


@service("wake")
def wake(call: Call) -> dict[str, Any]:
    """Take on a new owner's environment, and let go of the cell that a snapshot was taken in."""
    try:
        stale = [name for name in defaults.host_env if name not in call.args["env"]]
        defaults.host_env = call.args["env"]
        if call.args.get("cwd"):
            defaults.cwd = call.args["cwd"]
            processes.make_folder(defaults.cwd)
        for hook in WAKE_HOOKS:
            hook(call.args)
        return _ask_agent({**call.args, "op": "wake", "unset": stale}, call.blobs)[0]
    finally:
        requests.woke()


@service("kernel.ask")
def ask(call: Call) -> None:
    answer, blobs = _ask_agent(call.args, call.blobs)
    call.send(answer, *blobs)


@service("kernel.interrupt")
def interrupt(call: Call) -> dict[str, Any]:
    """A signal to the whole group reaches `!sleep` too, and needs no turn at the kernel's GIL."""
    if _kernel:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(_kernel.pid, signal.SIGINT)
    return {}
