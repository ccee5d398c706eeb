"""One kernel's process, from its start to the news of how it ended."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from zeish_guest import last_cell, local, wire
from zeish_guest.sandboxd import fork_server, processes
from zeish_guest.sandboxd.bridge import Bridge
from zeish_guest.sandboxd.calls import Refused, hub
from zeish_guest.sandboxd.cgroups import Cgroup
from zeish_guest.sandboxd.kernelspecs import Kernelspec

_numbers = itertools.count(1)


class Kernel:
    def __init__(self, context: str, spec: Kernelspec) -> None:
        self._spec = spec
        self._folder = f"{local.KERNELS}/{context}.{next(_numbers)}"
        processes.make_folder(self._folder)
        self.bridge = Bridge(self._folder, drops_unheard=context != wire.DEFAULT_CONTEXT, tcp=not spec.python)
        self.pid = 0
        self.exited = threading.Event()
        self.closed = threading.Event()
        """Its channels have been closed with `ending`."""
        self.ending: dict[str, Any] = {}
        self.reported = False
        """A host knows that it has ended."""
        self._code = 0
        self._log = b""
        self._linux_log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._linux_log, 0, os.SEEK_END)
        self._agent: socket.socket | None = None
        self._agent_turn = threading.Lock()

    def start(
        self, cgroup: Cgroup, cwd: str, preload: list[str], wanted: Callable[[], bool], *, template: bool
    ) -> bool:
        """Returns whether it answers. If not, it has been closed, and `ending` says why."""
        env = self._environment()
        recipe = self._recipe = fork_server.Recipe.of(self._spec.python, preload, env)
        if template and recipe.python:
            fork_server.prepare(recipe, wait=True)
        output, log = os.pipe()
        threading.Thread(target=self._keep_log, args=(output,), daemon=True).start()
        try:
            self._launch(recipe, cgroup, cwd, env, log)
        except OSError as error:
            self._log = str(error).encode()
            self._on_exit(127)
        finally:
            os.close(log)
        if not self.bridge.wait_for_kernel(lambda: wanted() and not self.exited.is_set()):
            self.signal(signal.SIGKILL)
            self._watch()
            self.closed.wait()
            return False
        threading.Thread(target=self._watch, daemon=True).start()
        if recipe.python:
            fork_server.prepare(recipe, wait=False)
        return True

    def _environment(self) -> dict[str, str]:
        return {**processes.environment(), **self._spec.env}

    def started_otherwise(self) -> bool:
        """Whether a variable has changed that Python reads as it starts."""
        return self._recipe != fork_server.Recipe.of(
            self._spec.python, self._recipe.preload, self._environment()
        )

    def _launch(
        self, recipe: fork_server.Recipe, cgroup: Cgroup, cwd: str, env: dict[str, str], log: int
    ) -> None:
        argv = self._spec.arguments(f"{self._folder}/{local.CONNECTION_FILE}")
        if recipe.python:
            arguments = [self._folder, *argv]
            if pid := fork_server.fork(recipe, arguments, env, cwd, log, self._on_exit):
                self.pid = pid
                with contextlib.suppress(ProcessLookupError):
                    cgroup.add(pid)
                return
            argv = [*recipe.python, *local.entry_point("shell.launch"), *arguments]
        self.pid = processes.spawn(
            argv, cgroup, env=env, cwd=cwd, on_exit=self._on_exit, stdout=log, stderr=log
        ).pid

    def _on_exit(self, code: int) -> None:
        self._code = code
        self.exited.set()

    def _keep_log(self, output: int) -> None:
        """ipykernel copies what subprocesses print to its own output, so only the end of that is kept."""
        while piece := os.read(output, 1 << 16):
            self._log = (self._log + piece)[-2000:]
        os.close(output)

    def _watch(self) -> None:
        self.exited.wait()
        time.sleep(0.05)  # for its last messages to reach our sockets
        ending = {
            "code": self._code,
            "out_of_memory": self._code == -signal.SIGKILL and self._was_killed_for_memory(),
            "log": self._log.decode(errors="replace"),
            "cell": last_cell.read(f"{self._folder}/{local.LAST_CELL}"),
        }
        os.close(self._linux_log)
        shutil.rmtree(self._folder, ignore_errors=True)

        def close() -> None:
            self.ending = ending
            self.reported |= self.bridge.close(ending)
            self.closed.set()

        hub.in_loop(close)

    def _was_killed_for_memory(self) -> bool:
        while True:
            try:
                if b"Killed process %d " % self.pid in os.read(self._linux_log, 8192):
                    return True
            except BrokenPipeError:  # older lines have been overwritten
                continue
            except BlockingIOError:
                return False

    def interrupt(self) -> None:
        if self._spec.interrupt_by_message:
            hub.in_loop(self.bridge.interrupt)
        else:
            self.signal(signal.SIGINT)
            if self.has_agent:
                # Python leaves a signal unhandled if it comes just ahead of a blocking call. This one ends that call.
                threading.Timer(0.1, self.signal, [signal.SIGURG]).start()

    def signal(self, number: int) -> None:
        """A signal to the whole group reaches `!sleep` too, and needs no turn at the kernel's GIL."""
        if self.pid and not self.exited.is_set():
            try:
                os.killpg(self.pid, number)
            except ProcessLookupError:  # one that has only just been forked has no group yet
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, number)

    @property
    def has_agent(self) -> bool:
        return bool(self._spec.python) and not self.exited.is_set()

    def ask(self, data: dict[str, Any], blobs: list[bytes], seconds: float | None = None) -> local.Message:
        """Call the kernel's agent. The connection is kept, so that a machine that has just woken needn't make one."""
        with self._agent_turn:
            connection, self._agent = self._agent or local.connect(f"{self._folder}/{local.AGENT}"), None
            connection.settimeout(seconds)
            local.send(connection, data, *blobs)
            answer, blobs = local.receive(connection)
            self._agent = connection
        if "error" in answer:
            raise Refused(answer["error"], answer["kind"])
        return answer, blobs
