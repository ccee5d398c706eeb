"""sandboxd's side of the fork server, a Python that has imported ipykernel and the preloaded modules.

A kernel that is forked from it skips those imports. It is only a cache: while it is missing, still importing or
out of date, kernels start by their command.
"""

from __future__ import annotations

import contextlib
import os
import re
import select
import socket
import subprocess
import threading
from dataclasses import dataclass, field

from zeish_guest import local
from zeish_guest.sandboxd import processes

_READ_AT_START = re.compile(
    r"(PYTHON(?!UNBUFFERED)|LD_|OMP_|OPENBLAS_|MKL_|NPY_|NUMPY_|NUMEXPR_|MPL|MATPLOTLIB|PANDAS_|ARROW_|LC_|XDG_|MALLOC_).*"
    r"|LANG|HOME|TMPDIR|GLIBC_TUNABLES"
)
_ANSWER_SECONDS = 30


@dataclass(frozen=True)
class Recipe:
    """All that makes one fork server differ from another."""

    python: list[str]
    preload: list[str]
    env: dict[str, str]
    """The variables that Python or the usual modules read as they start. The rest are set after the fork."""
    user: str = field(default_factory=lambda: processes.defaults.user)

    @classmethod
    def of(cls, python: list[str], preload: list[str], env: dict[str, str]) -> Recipe:
        return cls(
            python, preload, {name: text for name, text in env.items() if _READ_AT_START.fullmatch(name)}
        )


class _Server:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._ready = False
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = processes.spawn(
                [*recipe.python, *local.entry_point("shell.fork_server"), *recipe.preload],
                None,
                env={**processes.environment(from_host=False), **recipe.env},
                cwd="/",
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=False,  # Linux shares the CPU between sessions, whatever their priority
            )
        self._set_priority(19)

    def _set_priority(self, niceness: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, niceness)

    def is_ready(self, seconds: float | None) -> bool:
        """Raises OSError if it has ended."""
        if not self._ready and select.select([self._socket], [], [], seconds)[0]:
            local.receive(self._socket)
            self._socket.settimeout(_ANSWER_SECONDS)
            self._set_priority(0)
            self._ready = True
        return self._ready

    def fork(self, arguments: list[str], env: dict[str, str], cwd: str, log: int) -> int:
        """Raises OSError if it has ended, which it does when it finds that it is out of date."""
        socket.send_fds(self._socket, [b"."], [log])
        local.send(self._socket, {"arguments": arguments, "env": env, "cwd": cwd})
        return int(local.receive(self._socket)[0]["pid"])

    def end(self) -> None:
        self._process.kill()
        self._socket.close()


_server: _Server | None = None
_turn = threading.Lock()


def prepare(recipe: Recipe, *, wait: bool) -> None:
    """Have a server for the next kernel. Its imports get only the CPU time that nothing else wants."""
    global _server
    with _turn, contextlib.suppress(OSError):
        if _server and _server.recipe != recipe:
            _drop()
        _server = _server or _Server(recipe)
        if wait:
            _server.is_ready(None)


def fork(
    recipe: Recipe, arguments: list[str], env: dict[str, str], cwd: str, log: int, on_exit: processes.OnExit
) -> int | None:
    """The process id of a new kernel, whose output goes to `log`. None if no server can make it."""
    with _turn:
        try:
            if (server := _server) and server.recipe == recipe and server.is_ready(0):
                return processes.adopt(lambda: server.fork(arguments, env, cwd, log), on_exit)
        except OSError:
            _drop()
        return None


def _drop() -> None:
    global _server
    if _server:
        _server.end()
    _server = None
