"""A short random walk with kills, a full disk and damaged files. `tests/walk/` holds it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full


def test_a_short_walk_matches_the_model(template):
    steps = "30" if os.environ["ZEISH_VMM"] == "qemu" else "10"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]))
    argv = [sys.executable, "-m", "walk", "--steps", steps, "--seed", os.environ.get("ZEISH_TEST_SEED", "1")]
    if os.path.ismount("/reflink"):  # the nested host's spare disk
        argv += ["--disk", "/reflink"]
    done = subprocess.run(argv, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{steps} steps of seed" in done.stdout
