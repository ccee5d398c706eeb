"""A build environment under bubblewrap: new namespaces, one user, and no host file but the image's own."""

import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from zeish_kernel.base import apparmor
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images import folders, stopping
from zeish_kernel.images.build import seccomp
from zeish_kernel.images.build.build_env import INPUTS, BuildEnv, Serve
from zeish_kernel.images.programs import last_words
from zeish_kernel.images.tree import Tree

_PORT = 3128
_OUTER = ["--unshare-user", "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"]
_INNER = [
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--uid", "0", "--gid", "0", "--hostname", "zeish", "--die-with-parent", "--new-session"),
    *("--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE", "--cap-add", "CAP_FOWNER"),
]
# When root builds, a step's user is the real root, whom /proc/sys obeys without any capability.
_MOUNTS = ["--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys", "--dev", "/dev"]

# This runs between the two bubblewraps, in the step's network namespace but before any of the image's
# code. The socket that it hands out lets the host serve the proxy there, with no tap device.
_LISTEN = f"""
import os, socket, sys
with socket.socket(fileno=int(sys.argv[1])) as host, socket.create_server(("127.0.0.1", {_PORT})) as port:
    socket.send_fds(host, [b"."], [port.fileno()])
os.execv(sys.argv[2], sys.argv[2:])
"""


def obstacle() -> str | None:
    """Why steps can't run under bubblewrap on this host, if they can't."""
    program = shutil.which("bwrap")
    if program is None:
        return "bubblewrap is not installed"
    trial = [*apparmor.prefix(), program, *_OUTER, program, *_INNER, "--ro-bind", "/", "/", *_MOUNTS, "true"]
    done = subprocess.run(trial, capture_output=True)
    return last_words(done.stderr) if done.returncode else None


def _await_namespace(info: IO[bytes]) -> None:
    """Wait for the step's pid 1, which ends last. Until then a straggler could swap a file for a link."""
    info.seek(0)
    if pid := re.search(rb'"child-pid": (\d+)', info.read()):
        with suppress(ProcessLookupError), open(os.pidfd_open(int(pid[1])), "rb", buffering=0) as handle:
            if not select.select([handle], [], [], 60)[0]:
                raise ImageError("A step's processes won't end", "try the build again")


class Bubblewrap(BuildEnv):
    proxy = f"127.0.0.1:{_PORT}"

    def __init__(self, tree: Tree, folder: Path, serve: Serve, progress: Progress) -> None:
        super().__init__(progress)
        self._before = tree
        self._root = folder / "root"
        self._inputs = folder / "inputs"
        self._serve = serve
        self._inputs.mkdir()
        folders.write(tree, self._root)

    def give(self, files: Mapping[str, Path]) -> None:
        for name, file in files.items():
            (self._inputs / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, self._inputs / name)

    def execute(self, argv: list[str], on_line: Callable[[bytes], None]) -> int:
        program = shutil.which("bwrap") or "bwrap"
        with ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            rules = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            rules.write(seccomp.program())
            rules.seek(0)
            info = stack.enter_context(tempfile.TemporaryFile())
            command = [
                *apparmor.prefix(),
                program,
                *_OUTER,
                sys.executable,
                "-ISc",
                _LISTEN,
                str(theirs.fileno()),
            ]
            command += [program, *_INNER, "--bind", str(self._root), "/", *_MOUNTS]
            command += ["--ro-bind", str(self._inputs), INPUTS, "--seccomp", str(rules.fileno())]
            command += ["--info-fd", str(info.fileno()), "--chdir", self.workdir, "--clearenv"]
            command += [word for pair in self.env.items() for word in ("--setenv", *pair)]
            process = subprocess.Popen(
                [*command, "--", *argv],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=(theirs.fileno(), rules.fileno(), info.fileno()),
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
                stack.enter_context(self._serve(stack.enter_context(socket.socket(fileno=fd))))
            assert process.stdout
            while line := process.stdout.readline(1 << 16):
                on_line(line)
            return process.wait()

    def finish(self) -> Tree:
        return folders.read(self._root, self._before)

    def close(self) -> None:
        """Nothing outlives `execute`: each step has its own pid namespace."""
