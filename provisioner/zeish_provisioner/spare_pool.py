"""The spare relays of a process that starts kernels. Each has done its imports and woken a machine.

A relay that has started tells the provisioner what spares to keep, on a socket that it closes at its first pause
or its exit. Only then are they started, so a batch runner's one kernel shares the host with none.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import socket
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from zeish_kernel.base.deadlines import patience
from zeish_kernel.kernelspec import RELAY

_READ_AT_START = re.compile(
    r"(PYTHON|LD_|LC_|XDG_).*|PATH|HOME|LANG|TMPDIR|ZEISH_(HOME|PATIENCE|TEST_CHECKS)"
)
_EXIT_SECONDS = 0.3
"""A program that ends with its kernel has done so by then."""


@dataclass(frozen=True)
class Recipe:
    """All of a launch that can't be given to a running process."""

    command: list[str]
    env: dict[str, str]

    @classmethod
    def of(cls, argv: Sequence[str], env: Mapping[str, str]) -> Recipe:
        fixed = {name: text for name, text in env.items() if _READ_AT_START.fullmatch(name)}
        return cls(list(argv[: argv.index(RELAY) + 1]), fixed)


class _Spare:
    def __init__(self, recipe: Recipe, home: str, template: str) -> None:
        self.recipe, self.template = recipe, template
        self.socket, theirs = socket.socketpair()
        ours = {name: text for name, text in os.environ.items() if not _READ_AT_START.fullmatch(name)}
        with theirs:
            self.process = subprocess.Popen(
                [*recipe.command, "--spare", str(theirs.fileno()), "--home", home, "--template", template],
                env={**ours, **recipe.env},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def dismiss(self) -> None:
        """It takes the closed socket as its cue to exit, as it does when this process ends."""
        self.socket.close()
        threading.Thread(target=self.process.wait, daemon=True).start()


class SparePool:
    def __init__(self) -> None:
        self._spares: list[_Spare] = []
        self._last_template = ""
        self._lock = threading.Lock()

    def after_fork(self) -> None:
        for spare in self._spares:
            spare.socket.close()
        self._spares, self._lock = [], threading.Lock()

    def listen(self, recipe: Recipe) -> socket.socket:
        """The relay's end of a socket for its order."""
        ours, theirs = socket.socketpair()
        threading.Thread(target=self._obey, args=(recipe, ours), name="zeish-spares", daemon=True).start()
        return theirs

    def _obey(self, recipe: Recipe, relay: socket.socket) -> None:
        with relay, relay.makefile("rb") as lines:
            text = lines.read()
        if text:
            time.sleep(_EXIT_SECONDS)
            self.keep(recipe, **json.loads(text))

    def keep(self, recipe: Recipe, home: str, template: str, count: int) -> None:
        """With no `template`, as after a restart, the last one will do."""
        with self._lock:
            template = self._last_template = template or self._last_template
            alike = [
                spare
                for spare in self._spares
                if (spare.recipe, spare.template) == (recipe, template) and spare.process.poll() is None
            ][:count]
            for spare in self._spares:
                if spare not in alike:
                    spare.dismiss()
            self._spares = alike
            while len(self._spares) < count:
                self._spares.append(_Spare(recipe, home, template))

    async def claim(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, fds: Sequence[int]
    ) -> subprocess.Popen[bytes] | None:
        """A relay that now runs as if it had been launched so, with its sockets bound. `spare.py` lists the `fds`."""
        recipe, loop = Recipe.of(argv, env), asyncio.get_running_loop()
        with self._lock:
            if not (spare := next((spare for spare in self._spares if spare.recipe == recipe), None)):
                return None
            self._spares.remove(spare)
        launch = {"arguments": argv[len(recipe.command) :], "env": dict(env), "cwd": os.path.abspath(cwd)}
        answer = b""
        try:
            socket.send_fds(spare.socket, [b"."], fds)
            spare.socket.setblocking(False)
            async with asyncio.timeout(patience(30)):
                await loop.sock_sendall(spare.socket, json.dumps(launch).encode())
                spare.socket.shutdown(socket.SHUT_WR)
                answer = await loop.sock_recv(spare.socket, 1)
        except OSError:  # it has timed out, or been killed
            pass
        finally:
            if not answer:
                spare.process.terminate()
                spare.dismiss()
            spare.socket.close()
        return spare.process if answer else None


pool = SparePool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.after_fork)
