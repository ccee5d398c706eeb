"""Installing Python packages in a workshop.

The host's pip downloads the wheels, so its indexes, logins and cache apply and none of them enters the
image. What needs building is left to the image's own pip, which is confined.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from zeish_kernel.errors import ImageError
from zeish_kernel.home import Home
from zeish_kernel.images.build.interpreter import Interpreter
from zeish_kernel.images.build.workshop import INPUTS, Workshop
from zeish_kernel.images.programs import last_words

_WHEELS = f"{INPUTS}/wheels"
_CURE = "check the names and versions, and add a compiler with --apt for a package that has no wheel"


def install(home: Home, workshop: Workshop, python: Interpreter, wanted: Sequence[str], folder: Path) -> None:
    """Install requirements, each a line of a requirements file. An image without pip gets that too."""
    pip = [python.path, "-m", "pip"]
    if "pip" not in python.modules:
        pip = _seed_pip(home, workshop, python, folder)
        wanted = [*wanted, "pip"]
    listing = folder / "requirements.txt"
    listing.write_text("\n".join(wanted) + "\n")
    workshop.give({listing.name: listing})
    command = [*pip, "install", "--no-compile", "--find-links", _WHEELS, "-r", f"{INPUTS}/{listing.name}"]
    workshop.progress("Downloading Python packages")
    try:
        _download(home, workshop, python, listing, folder)
        command.append("--no-index")
    except ImageError as error:
        workshop.progress(f"Leaving it to the image's pip, because: {error}")
    workshop.run("Installing Python packages", command, _CURE)


def _seed_pip(home: Home, workshop: Workshop, python: Interpreter, folder: Path) -> list[str]:
    listing = folder / "pip.txt"
    listing.write_text("pip\n")
    (wheel,) = _download(home, workshop, python, listing, folder)
    # Run from its wheel, pip would find itself installed already.
    command = [python.path, f"{_WHEELS}/{wheel}/pip", "install", "--no-index", "--ignore-installed"]
    workshop.run("Installing pip", [*command, "--no-compile", f"{_WHEELS}/{wheel}"], "use an image with pip")
    return [python.path, "-m", "pip"]


def _download(home: Home, workshop: Workshop, python: Interpreter, listing: Path, folder: Path) -> list[str]:
    """Hand the workshop a wheel for everything that `listing` needs, and return their names."""
    if re.search(r"://|^\s*-", listing.read_text(), re.MULTILINE):
        raise ImageError("a requirement is a URL or an option, which the host doesn't follow.")
    target = Path(tempfile.mkdtemp(dir=folder))
    command = [
        sys.executable,
        "-P",
        str(Path(__file__).with_name("host_pip.py")),
        json.dumps(python.markers()),
    ]
    command += ["download", "--only-binary", ":all:", *python.pip_options(), "--no-input"]
    command += ["--disable-pip-version-check", "--dest", str(target), "-r", str(listing)]
    env = {"PIP_CACHE_DIR": str(home.folder("cache", "pip")), **os.environ}
    lines = []
    with subprocess.Popen(
        command, cwd=target, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        for line in process.stdout:
            lines.append(line)
            if line.startswith("Collecting "):
                workshop.progress(f"Downloading Python packages: {line.split()[1]}")
    if process.returncode:
        raise ImageError(f"The host's pip found no wheels ({last_words(''.join(lines))}): check its index.")
    wheels = sorted(target.glob("*.whl"))
    workshop.give({f"wheels/{wheel.name}": wheel for wheel in wheels})
    return [wheel.name for wheel in wheels]
