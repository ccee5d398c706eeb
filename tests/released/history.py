"""The releases, and their code, taken from git's history and run in subprocesses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BEFORE_0_1_0 = ["d315fbf", "9272047"]
RELEASES = [*BEFORE_0_1_0, "b390e59"]
"""Oldest first. The third is 0.1.0."""
HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]


class Code:
    """One tree of our sources. The venv has today's installed, so each process is checked for whose it ran."""

    def __init__(self, name, folder, traces):
        self.name, self.folder, self._traces = name, folder, traces
        self.is_before_0_1_0 = name in BEFORE_0_1_0
        path = [folder, folder / "guest", folder / "provisioner", HERE / "tracing"]
        self.env = {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            # `-c` and `-m` would put the current folder first, and that may be the checkout.
            "PYTHONSAFEPATH": "1",
            "IMPORT_TRACES": str(traces),
        }

    def assert_ran_in(self, pid):
        """The process has imported modules of ours, and all of them from this tree."""
        files = (self._traces / str(pid)).read_text().splitlines()
        assert files and [file for file in files if not Path(file).is_relative_to(self.folder)] == []

    def python(self, *words, cwd, env):
        """Run Python to a good end, and return what it printed."""
        with subprocess.Popen(
            [sys.executable, *map(str, words)],
            cwd=cwd,
            env={**os.environ, **env, **self.env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                stdout, stderr = process.communicate()
            finally:
                process.kill()
        assert process.returncode == 0, stderr
        self.assert_ran_in(process.pid)
        return stdout

    def program(self, name, *words, cwd, env):
        return self.python(HERE / "programs" / f"{name}.py", *words, cwd=cwd, env=env)

    def zeish(self, *words, cwd, env):
        return self.python("-m", "zeish_kernel", *words, cwd=cwd, env=env)


def unpack(commit, folder):
    """A commit's code, in an empty folder."""
    parts = ["guest", "provisioner", "zeish_kernel", "pyproject.toml"]
    try:
        archive = subprocess.run(["git", "archive", commit, *parts], cwd=CHECKOUT, capture_output=True)
        problem = archive.stderr.decode().strip() if archive.returncode else None
    except FileNotFoundError:
        problem = "git is missing"
    if problem is not None:
        # A shallow clone in CI would otherwise turn all these tests off, and nobody would see it.
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"Release {commit} is not in this checkout's history ({problem})")
    for name in ("code", "traces"):
        (folder / name).mkdir()
    subprocess.run(["tar", "-x", "-C", folder / "code"], input=archive.stdout, check=True)
    return Code(commit, folder / "code", folder / "traces")
