"""The one place where a VMM, or a helper of one, becomes a process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from zeish_kernel.base import vmm_filter
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.programs import require
from zeish_kernel.errors import MachineError
from zeish_kernel.vmm import layout
from zeish_kernel.vmm.jail import command, support

CONSOLE_TAIL = 32 * 1024
_CONSOLE_REST = 0.02

# Linux sends the parent-death signal when the *thread* that forked ends, so one lasting thread forks all.
# They inherit its mask: systemd sends SIGTERM to every process of a service, and this one must save them first.
_spawner = ThreadPoolExecutor(
    1, "zeish-spawner", signal.pthread_sigmask, (signal.SIG_BLOCK, [signal.SIGTERM])
)


class Process:
    """A child that dies with this process, even on SIGKILL. Only the end of its output is kept."""

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdout
        self._child = child
        self.pid = child.pid
        """The process that runs the program itself, not a wrapper around it."""
        self._inner = -1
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

    def follow(self, pid: int) -> None:
        """The child is a wrapper, which ends when its own child `pid` has."""
        if not self.exited.done():
            self._inner = os.pidfd_open(pid)
            self.pid = pid

    @property
    def output(self) -> str:
        return self._tail.decode(errors="replace")

    def kill(self) -> None:
        if self.exited.done():
            return
        with contextlib.suppress(ProcessLookupError):
            if self._inner >= 0:  # so that `exited` means that the program can write no more
                signal.pidfd_send_signal(self._inner, signal.SIGKILL)
            else:
                os.killpg(self._child.pid, signal.SIGKILL)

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
        if self._inner >= 0:
            self.kill()
            os.close(self._inner)
        self._read()
        self._output.close()
        self.exited.set_result(self._child.wait())


class Launcher:
    """Starts the processes of one machine. Its VMM gets a jail wherever the host can give one."""

    def __init__(self, folder: Path, *, tap: bool = False) -> None:
        """`tap` asks for one in the jail."""
        self.folder = folder
        self.support = support.find()
        self.jailed = not self.support.no_jail
        self.tap = tap and not self.support.no_tap
        self.has_proc = not (self.jailed and self.support.no_proc)
        self.network_namespace = -1
        """With a tap and once launched, a descriptor of the VMM's namespace, until `close`."""

    def make_folder(self) -> None:
        """With `shared` in it, which the VMM may only read."""
        self.folder.mkdir(parents=True)
        if self.support.has_landlock:  # a right to a folder would hold for all that is under it
            (beside := self.folder.with_name(f"{self.folder.name}-shared")).mkdir()
            (self.folder / "shared").symlink_to(f"../{beside.name}")
        else:
            (self.folder / "shared").mkdir()

    async def launch(
        self,
        argv: Sequence[str],
        *,
        fds: Sequence[int] = (),
        kvm: bool = False,
        proc: bool = False,
        tap_up: bool = False,
        helper: bool = False,
        memory_on_stdin: bool = False,
    ) -> Process:
        """Run a VMM in the machine's folder. `fds` keep their numbers, and `kvm` asks for /dev/kvm.

        `proc` asks for a /proc, and needs `has_proc`.
        With `tap_up` the tap is up from the start. It has no address and no way out until the filter stands.

        A `helper` serves the VMM from outside its jail, as a disk server that mounts must.

        `memory_on_stdin` is for a jailed VMM that opens its memory file for writing, although it maps it
        privately. Told a name that doesn't exist, it creates it, and the filter answers with descriptor 0:
        the real file, read-only. Descriptor `spare_fd(fds)` is then a copy of its output.
        """
        if helper or not self.jailed:
            return await Process.spawn(argv, self.folder, fds)
        program, namespaces = argv[0], not self.support.no_namespaces
        seccomp = vmm_filter.program(create_gives_stdin=memory_on_stdin, namespaces=namespaces)
        if memory_on_stdin:
            argv = ["/bin/sh", "-c", f'exec "$@" <{layout.MEMORY} {spare_fd(fds)}>&1', "sh", *argv]
        if not namespaces:
            jail = command.without_namespaces(self.folder, program, seccomp, kvm=kvm)
            return await Process.spawn([*jail, *argv], self.folder, fds)
        jail = [*command.namespaces(tap=self.tap, tap_up=tap_up), *command.system()]
        jail += command.files(self.folder, program, kvm=kvm, proc=proc)
        ours, theirs = socket.socketpair()
        with ours, theirs, open(os.memfd_create("zeish-seccomp"), "r+b", buffering=0) as rules:
            os.pwrite(rules.fileno(), seccomp, 0)
            jail += ["--seccomp", str(rules.fileno()), "--info-fd", str(theirs.fileno()), "--"]
            process = await Process.spawn(
                [*jail, *argv], self.folder, [*fds, rules.fileno(), theirs.fileno()]
            )
            theirs.close()
            try:
                await self._follow(process, ours)
            except BaseException:
                await process.stop()
                raise
        return process

    async def _follow(self, process: Process, info: socket.socket) -> None:
        """Learn from bubblewrap which process is the VMM."""
        info.setblocking(False)
        text = b""
        async with asyncio.timeout(patience(60)):
            while more := await asyncio.get_running_loop().sock_recv(info, 4096):
                # bubblewrap writes in pieces, and would die of a socket that was closed between them.
                if b"}" in (text := text + more):
                    break
            if found := re.search(rb'"child-pid": (\d+)', text):
                # A VMM that has ended already is its driver's to explain.
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                    process.follow(int(found[1]))
                    if self.tap:
                        self.network_namespace = os.open(f"/proc/{process.pid}/ns/net", os.O_RDONLY)
                return
            await asyncio.shield(process.exited)
        raise MachineError(f"Its jail couldn't be made: {process.output.strip()[-300:]}")

    def close(self) -> None:
        if self.network_namespace >= 0:
            os.close(self.network_namespace)
            self.network_namespace = -1


def spare_fd(fds: Sequence[int]) -> int:
    """A descriptor that is none of these, and that a shell can name."""
    return next(number for number in range(3, 10) if number not in fds)
