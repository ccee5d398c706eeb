"""A thread in the kernel that does what the host asks between cells, or while one is blocked."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time
from typing import Any

from zeish_guest import local, wire
from zeish_guest.preloading import effects, waiting
from zeish_guest.shell import cell_envs, own, randomness, recovery, sweep, values, widgets


def _load_item(pickled: bytes) -> Any:
    try:
        return values.loads(pickled)
    except ImportError as error:
        cure = "pass plain data, or install that module in the machine"
        raise type(error)(f"The item can't be unpickled in the clone ({error}): {cure}.") from None


class Agent:
    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def serve(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            with connection, contextlib.suppress(OSError):
                connection.settimeout(None)
                while True:
                    self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        args, blobs = local.receive(connection)
        try:
            answer, blobs = getattr(self, f"do_{args['op']}")(args, blobs) or ({}, [])
        except BaseException as error:  # a value's own __reduce__ may raise anything
            answer, blobs = {"error": str(error), "kind": type(error).__name__}, []
        local.send(connection, answer, *blobs)

    def do_variables(self, args: dict[str, Any], blobs: list[bytes]) -> None:
        for name in args["unset"]:
            os.environ.pop(name, None)
        os.environ.update({name: text for name, text in args["env"].items() if os.environ.get(name) != text})

    def do_wake(self, args: dict[str, Any], blobs: list[bytes]) -> local.Message:
        cell_envs.drop()  # now, or the end of the saved cell would undo the variables that are set here
        self.do_variables(args, [])
        if "TZ" in args["env"] or "TZ" in args["unset"]:
            time.tzset()
        namespace = self._shell.user_ns
        if session := args["env"].get("JPY_SESSION_NAME"):
            namespace["__session__"] = session
        if args.get("cwd"):
            os.chdir(args["cwd"])
            sys.path_importer_cache.pop("", None)
            if args["reason"] == "new":
                namespace["_dh"][:] = [type(namespace["_dh"][0])(args["cwd"])]
                effects.as_in_a_new_python(sys.modules)
        randomness.reseed_openssl()
        if args["reason"] != "restore" and not args.get("was_spare"):  # which has had its own wake
            randomness.reseed(args.get("stream"))
        if "clone" in args:
            self._bind(args["clone"], blobs)
        if "results" in args:
            self._adopt_results(args["results"], blobs)
        kernel = self._shell.kernel
        return {
            "outdated": args["reason"] == "new" and waiting.would_fail(),
            "comms": widgets.resync(kernel, args["comms"]) if "comms" in args else [],
            "debugging": bool(getattr(getattr(kernel, "debugger", None), "is_started", False)),
        }, []

    def _bind(self, clone: dict[str, Any], blobs: list[bytes]) -> None:
        namespace = self._shell.user_ns
        if blobs:
            sweep.current = sweep.Sweep([], [])
        item = _load_item(blobs[0]) if blobs else sweep.current.items[clone["index"]]
        namespace["fork_index"] = clone["index"]
        if clone["target"]:
            bound: dict[str, Any] = {"__item__": item}
            exec(f"{clone['target']} = __item__", namespace, bound)
            del bound["__item__"]
            namespace.update(bound)

    def _adopt_results(self, fork: dict[str, Any], blobs: list[bytes]) -> None:
        """In a kept clone: the list that its parent got. `blobs` are the values, then any pickled items."""
        count = len(fork["records"])
        if blobs[count:]:
            sweep.current = sweep.Sweep([values.loads(item) for item in blobs[count:]], [])
        self._shell.user_ns[fork["into"]] = sweep.current.results(fork["records"], blobs[:count])

    def do_value(self, args: dict[str, Any], blobs: list[bytes]) -> local.Message:
        """The last cell's value, pickled."""
        value = self._shell.last_execution_result.result
        pickled = b"" if value is None else values.dumps(value, sweep.current.shared)
        if len(pickled) > wire.MAX_MESSAGE - wire.MAX_FRAME:
            raise ValueError(f"it takes {len(pickled) >> 20} MiB, and {wire.MAX_MESSAGE >> 20} is the limit")
        return {}, [pickled]

    def do_own(self, args: dict[str, Any], blobs: list[bytes]) -> local.Message:
        return own.listing(), []

    def do_stop_renames(self, args: dict[str, Any], blobs: list[bytes]) -> local.Message:
        from zeish_guest.workspace import renames

        return {"fd": renames.stop_here()}, []

    def do_lacking(self, args: dict[str, Any], blobs: list[bytes]) -> local.Message:
        return {"modules": recovery.lacking(args["modules"])}, []

    def do_recovered(self, args: dict[str, Any], blobs: list[bytes]) -> None:
        recovery.pieces.extend(blobs)

    def do_freeze(self, args: dict[str, Any], blobs: list[bytes]) -> None:
        """End a template's warm-up, leaving no trace of its cells."""
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        self._shell.user_ns.pop("_exit_code", None)
        self._shell.history_manager.reset(new_session=False)
        randomness.before_freeze()
        waiting.freeze()


def start(shell: Any, path: str) -> None:
    listener = local.listen(path)
    thread = threading.Thread(target=Agent(shell).serve, args=(listener,), name="zeish-agent", daemon=True)
    # The debugger's own marks for a thread that it must neither show nor stop.
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    thread.start()
