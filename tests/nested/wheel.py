"""This checkout's wheel, for a test that installs it in a host with no package index."""

import subprocess
import sys
import tempfile
from pathlib import Path

from nested import CHECKOUT

FOLDER = CHECKOUT / ".cache" / "wheel"


def build() -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--wheel-dir", scratch, CHECKOUT], check=True)
        (built,) = Path(scratch).iterdir()
        return built.replace(FOLDER / built.name)


def newest() -> Path:
    return max(FOLDER.glob("*.whl"), key=lambda file: file.stat().st_mtime, default=None) or build()
