"""The one place where a VMM, or a helper of one, becomes a process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from zeish_kernel.errors import HostError

CONSOLE_TAIL = 32 * 1024
_CONSOLE_REST = 0.02

# Linux sends the parent-death signal when the *thread* that forked ends, so one lasting thread forks all.
_spawner = ThreadPoolExecutor(1, thread_name_prefix="zeish-spawner")


def require(program: str, package: str) -> str:
    """The path of a host program, or an error that names the package to install."""
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if not path:
        raise HostError(f"This host has no {program}: install {package} (`zeish doctor` gives the command).")
    return path


class Process:
    """A child that dies with this process, even on SIGKILL. Only the end of its output is kept."""

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdout
        self._child = child
        self._output = child.stdout
        self._tail = b""
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        self._pidfd = os.pidfd_open(child.pid)
        os.set_blocking(self._output.fileno(), False)
        self._listen()
        self._loop.add_reader(self._pidfd, self._reap)

    @classmethod
    async def spawn(cls, argv: Sequence[str], cwd: Path, fds: Sequence[int] = ()) -> Process:
        """Start `argv` unconfined, with none of the host's environment but PATH."""
        tied = [require("setpriv", "util-linux"), "--pdeathsig", "KILL", *argv]
        # Waiting here takes a millisecond, and leaves no moment when a cancel could orphan the child.
        child = _spawner.submit(
            subprocess.Popen,
            tied,
            cwd=cwd,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            pass_fds=fds,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ).result()
        return cls(child)

    @property
    def pid(self) -> int:
        """The process that runs the program itself, not a wrapper around it."""
        return self._child.pid

    @property
    def output(self) -> str:
        return self._tail.decode(errors="replace")

    def kill(self) -> None:
        if not self.exited.done():
            self._child.kill()

    async def stop(self) -> None:
        self.kill()
        await asyncio.shield(self.exited)

    def _listen(self) -> None:
        if not self._output.closed:
            self._loop.add_reader(self._output, self._readable)

    def _readable(self) -> None:
        # Resting between reads bounds what a guest that floods its console can cost us.
        self._loop.remove_reader(self._output)
        if self._read():
            self._loop.call_later(_CONSOLE_REST, self._listen)

    def _read(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._output.fileno(), 1 << 16)
            self._tail = (self._tail + data)[-CONSOLE_TAIL:]
            return bool(data)
        return True

    def _reap(self) -> None:
        self._loop.remove_reader(self._pidfd)
        self._loop.remove_reader(self._output)
        os.close(self._pidfd)
        self._read()
        self._output.close()
        self.exited.set_result(self._child.wait())


class Launcher:
    """Starts the processes of one machine."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    async def launch(
        self, argv: Sequence[str], *, fds: Sequence[int] = (), kvm: bool = False, helper: bool = False
    ) -> Process:
        """Run a VMM in the machine's folder. `fds` keep their numbers, and `kvm` asks for /dev/kvm.

        A `helper` serves the VMM from outside its jail, as a disk server that mounts must.
        """
        return await Process.spawn(argv, self.folder, fds)
