"""The fork server: imports what a kernel needs once, and then forks a kernel whenever sandboxd asks."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import os
import site
import socket
import stat
import sys
import time
import types
from typing import Any

from zeish_guest import linux, local
from zeish_guest.preloading import recorder, waiting
from zeish_guest.shell import launch, randomness

# ipykernel imports these only as it starts, or at the first cell.
_LATE = (
    "ipykernel.debugger",
    "IPython.extensions.storemagic",
    "IPython.core.completerlib",
    "faulthandler",
)


def _mark(path: str) -> object:
    """Something that changes with a file's content, or with the names in a folder."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return {name: name.endswith(".pth") and _mark(f"{path}/{name}") for name in _names(path)}
    except OSError:
        return None
    return status.st_size, status.st_ctime_ns


def _names(folder: str) -> set[str]:
    return set(os.listdir(folder)) - {"__pycache__"}


def _preload(modules: list[str]) -> None:
    """They see what they would in a kernel: pandas picks its display options by that, and pyplot its backend."""
    if not os.environ.get("MPLBACKEND"):
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    vars(builtins)["get_ipython"] = lambda: types.SimpleNamespace(kernel=None)
    for module in modules:
        with contextlib.suppress(Exception):  # the user's own import will say what is wrong
            recorder.run(f"import {module}", is_usual=True)
    del vars(builtins)["get_ipython"]


def _loaded_files() -> set[str]:
    with open("/proc/self/maps") as maps:
        paths = {line[line.index("/") : -1] for line in maps if "/" in line}
    files = (
        vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")
    )
    return paths | {file for file in files if isinstance(file, str)}


def main() -> None:
    """The arguments are the modules to preload, and the standard input is a socket to sandboxd."""
    with open("/proc/self/comm") as comm:
        name = comm.read().strip()
    linux.set_name("fork-server")
    sandboxd = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    launch.prepare()
    # An install changes a folder of the path, even one that these modules only looked for and didn't find.
    marks = {path: _mark(path) for path in (*sys.path, site.getusersitepackages()) if path != local.CODE}
    for module in _LATE:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    marks |= {path: _mark(path) for path in _loaded_files()}
    _preload(sys.argv[1:])
    randomness.before_freeze()
    waiting.freeze()
    local.send(sandboxd, {})
    request = _serve(sandboxd, marks)
    sandboxd.close()
    linux.set_name(name)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    time.tzset()
    randomness.reseed()
    randomness.reseed_openssl()
    launch.run(request["arguments"])


def _serve(sandboxd: socket.socket, marks: dict[str, object]) -> dict[str, Any]:
    """Returns only in a new kernel, with the request for it."""
    while logs := socket.recv_fds(sandboxd, 1, 1)[1]:
        request, _ = local.receive(sandboxd)
        if any(_mark(path) != marks[path] for path in marks):
            break
        if parent := os.fork():
            os.close(logs[0])
            if os.waitpid(parent, 0)[1]:
                break
        elif kernel := os.fork():  # so that the kernel is an orphan, and sandboxd learns how it ends
            local.send(sandboxd, {"pid": kernel})
            os._exit(0)
        else:
            os.setsid()
            for fd in (1, 2):
                os.dup2(logs[0], fd)
            os.close(logs[0])
            return request
    os._exit(0)
