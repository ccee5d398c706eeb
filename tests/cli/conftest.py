import os
import subprocess
import sys

import pytest


@pytest.fixture
def zeish(tmp_path):
    """Runs the command, and checks its status."""

    def run(*words, status=0, home=None, **env):
        env = {**os.environ, **env, **({"ZEISH_HOME": str(home)} if home else {})}
        argv = [sys.executable, "-m", "zeish_kernel", *map(str, words)]
        done = subprocess.run(
            argv, cwd=tmp_path, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert (
            done.returncode == status and "Traceback (most recent call last):\n  File" not in done.stderr
        ), done.stderr
        return done

    return run
