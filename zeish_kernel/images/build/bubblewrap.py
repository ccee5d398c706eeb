"""A build environment under bubblewrap: new namespaces, and no host file but the image's own."""

import marshal
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import IO

from zeish_kernel.base import apparmor
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images import folders, stopping
from zeish_kernel.images.accounts import ROOT, Account
from zeish_kernel.images.build import seccomp
from zeish_kernel.images.build.build_env import INPUTS, MOUNTED, ROOT_AREA, BuildEnv, Serve
from zeish_kernel.images.folders import Listing
from zeish_kernel.images.owners import main
from zeish_kernel.images.owners.table import Owners
from zeish_kernel.images.programs import last_words
from zeish_kernel.images.tree import Tree

_AS_ROOT = ("--unshare-user", "--uid", "0", "--gid", "0", "--die-with-parent")
# The tracer looks into folders whatever their modes, and the inner namespace can map root only with CAP_SETFCAP.
_OUTER = [*_AS_ROOT, "--cap-add", "ALL", "--unshare-net", "--dev-bind", "/", "/"]
_INNER = [
    *(*_AS_ROOT, "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--hostname", "zeish", "--new-session"),
    *("--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE", "--cap-add", "CAP_FOWNER"),
]
# When root builds, a step's user is the real root, whom /proc/sys obeys without any capability.
_MOUNTS = [
    "--proc",
    "/proc",
    "--ro-bind",
    "/proc/sys",
    "/proc/sys",
    "--dev",
    "/dev",
    "--chmod",
    "1777",
    "/dev/shm",
]
_TRACER = (
    f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); import {main.__name__} as m; m.main()"
)


def obstacle() -> str | None:
    """Why steps can't run under bubblewrap on this host, if they can't."""
    if shutil.which("bwrap") is None:
        return "bubblewrap is not installed"
    output: list[bytes] = []
    trial = ["--ro-bind", "/", "/", *_MOUNTS, "--", "/bin/sh", "-c", "cd /dev/shm; : > file; chown 1 file"]
    failed = _confined(
        trial, seccomp.program(shows_owners=True), ROOT, {}, lambda _: nullcontext(), output.append
    )
    return last_words(b"".join(output)) if failed else None


def _confined(
    options: list[str],
    filter: bytes,
    user: Account,
    owners: Owners,
    serve: Serve,
    on_line: Callable[[bytes], None],
) -> int:
    """Run the inner bubblewrap under the tracer, and bring `owners` up to date."""
    program = shutil.which("bwrap") or "bwrap"
    with ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        rules, state, info = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        rules.write(filter)
        state.write(marshal.dumps((user.uid, user.gid, user.groups, owners)))
        rules.seek(0)
        state.seek(0)
        command = [*apparmor.prefix(), program, *_OUTER]
        command += [sys.executable, "-ISc", _TRACER, str(theirs.fileno()), str(state.fileno())]
        command += [program, *_INNER, "--seccomp", str(rules.fileno()), "--info-fd", str(info.fileno())]
        process = subprocess.Popen(
            [*command, *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[each.fileno() for each in (theirs, rules, state, info)],
            # A step can read the environment of bubblewrap's own process, which is its pid 1.
            env={key: os.environ[key] for key in ("LD_LIBRARY_PATH",) if key in os.environ},
            umask=0o022,
        )
        stack.callback(_await_namespace, info)
        stack.enter_context(process)
        stack.callback(process.kill)
        stack.enter_context(stopping.watching(process))
        theirs.close()
        for fd in socket.recv_fds(ours, 1, 1)[1]:
            stack.enter_context(serve(stack.enter_context(socket.socket(fileno=fd))))
        assert process.stdout
        while line := process.stdout.readline(1 << 16):
            on_line(line)
        status = process.wait()
        state.seek(0)
        try:
            now = marshal.loads(state.read())[-1]
        except EOFError:
            raise ImageError(
                "A step's owners couldn't be saved", f"make room in {tempfile.gettempdir()}"
            ) from None
        owners.clear()
        owners.update(now)
        return status


def _await_namespace(info: IO[bytes]) -> None:
    """Wait for the step's pid 1, which ends last. Until then a straggler could swap a file for a link."""
    info.seek(0)
    if pid := re.search(rb'"child-pid": (\d+)', info.read()):
        with suppress(ProcessLookupError), open(os.pidfd_open(int(pid[1])), "rb", buffering=0) as handle:
            if not select.select([handle], [], [], 60)[0]:
                raise ImageError("A step's processes won't end", "try the build again")


class Bubblewrap(BuildEnv):
    proxy = f"127.0.0.1:{main.PORT}"

    def __init__(self, tree: Tree, folder: Path, serve: Serve, progress: Progress) -> None:
        super().__init__(tree, folder, progress)
        self._inputs = folder / "inputs"
        self._serve = serve
        self._owners: Owners = {}
        self._inputs.mkdir()
        self.add(tree)

    def give(self, files: Mapping[str, Path]) -> None:
        for name, file in files.items():
            (self._inputs / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, self._inputs / name)

    def _execute(self, argv: list[str], on_line: Callable[[bytes], None]) -> int:
        options = [
            "--bind",
            str(self._folder / ROOT_AREA),
            "/",
            *_MOUNTS,
            "--ro-bind",
            str(self._inputs),
            INPUTS,
        ]
        for area, target, writable in self._mounts:
            options += ["--bind" if writable else "--ro-bind", str(self._folder / area / MOUNTED), target]
        options += ["--chdir", self.workdir, "--clearenv"]
        options += [word for pair in self.env.items() for word in ("--setenv", *pair)]
        filter = seccomp.program(shows_owners=self._shows_owners)
        return _confined([*options, "--", *argv], filter, self.user, self._owners, self._serve, on_line)

    def _put(self, area: str, layer: Tree) -> None:
        folders.write(layer, self._folder / area, self._owners)

    def _list(self, area: str) -> Listing:
        return folders.listing(self._folder / area, self._owners)

    def _fetch(self, area: str, paths: list[str]) -> AbstractContextManager[Tree]:
        return folders.read(self._folder / area, paths, self._owners)

    def _remove(self, area: str, path: str) -> None:
        folders.remove(self._folder / area, path)

    def close(self) -> None:
        """Nothing outlives a step, as each has its own pid namespace. This only frees the disk."""
        if (self._folder / ROOT_AREA).exists():
            folders.remove(self._folder, ROOT_AREA)
