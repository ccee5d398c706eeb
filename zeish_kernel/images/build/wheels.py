"""Installing Python packages in a build environment.

The host's pip downloads the wheels, so its indexes, logins and cache apply and none of them enters the
image. What needs building is left to the image's own pip, which is confined.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.errors import ImageError
from zeish_kernel.images import stopping
from zeish_kernel.images.build.build_env import INPUTS, BuildEnv
from zeish_kernel.images.build.interpreter import Interpreter
from zeish_kernel.images.build.requirements import Requirements
from zeish_kernel.images.programs import last_words

_WHEELS = f"{INPUTS}/wheels"
_BY_NAME = re.compile(r"\w[^/@]*")


class Pip:
    def __init__(self, home: Home, build_env: BuildEnv, python: Interpreter, folder: Path) -> None:
        self._home = home
        self._build_env = build_env
        self._python = python
        self._folder = folder

    def seed(self) -> None:
        """Install pip itself, by running it from its wheel."""
        (name,) = self._download(Requirements(["pip"]))
        wheel = f"{_WHEELS}/{name}"
        options = ["--no-index", "--no-compile", "--ignore-installed"]
        command = [self._python.path, f"{wheel}/pip", "install", *options, wheel]
        self._build_env.run("Installing pip", command, "start from an image that has pip")

    def install(self, wanted: Requirements) -> None:
        lists = self._write(wanted)
        self._build_env.give({**wanted.files, **{file.name: file for file in lists.iterdir()}})
        command = [self._python.path, "-m", "pip", "install", "--no-compile", "--find-links", _WHEELS]
        command += _arguments(wanted, INPUTS)
        if only_wheels := self._fetch_for(wanted):
            command.append("--no-index")
        version = ".".join(map(str, self._python.version[:2]))
        cure = (
            f"check that those versions exist for Python {version}, and use --apt for any compiler they need"
        )
        with self._build_env.owners_unseen() if only_wheels else nullcontext():
            self._build_env.run("Installing Python packages", command, cure)

    def _fetch_for(self, wanted: Requirements) -> bool:
        """Download what the host safely can. Returns whether that was everything."""
        # An option may choose another index, and then the host's would supply the wrong packages.
        if any(line.startswith("-") for line in wanted.lines + wanted.constraints):
            return False
        lines, limits = (
            list(filter(_BY_NAME.fullmatch, each)) for each in (wanted.lines, wanted.constraints)
        )
        try:
            if lines:
                self._download(Requirements(lines, limits, dependencies=wanted.dependencies))
        except ImageError as error:
            self._build_env.progress(f"Leaving the download to the image's pip. {error}")
            return False
        return (lines, limits) == (wanted.lines, wanted.constraints)

    def _download(self, wanted: Requirements) -> list[str]:
        """Hand the build environment a wheel for everything that is needed, and return their names."""
        self._build_env.progress("Downloading Python packages")
        target = self._write(wanted)
        wrapper = str(Path(__file__).with_name("host_pip.py"))
        command = [sys.executable, "-P", wrapper, json.dumps(self._python.markers()), "download"]
        command += ["--only-binary", ":all:", *self._python.pip_options(), "--no-input"]
        command += ["--disable-pip-version-check", "--dest", str(target), *_arguments(wanted, str(target))]
        env = {"PIP_CACHE_DIR": str(self._home.folder("cache", "pip")), **os.environ}
        lines = []
        with (
            subprocess.Popen(
                command, cwd=target, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            ) as process,
            stopping.watching(process),
        ):
            assert process.stdout
            for line in process.stdout:
                lines.append(line)
                if line.startswith("Collecting "):
                    self._build_env.progress(f"Downloading Python packages: {line.split()[1]}")
        if process.returncode:
            why = last_words("".join(lines))
            raise ImageError(
                f"The host's pip found no wheels ({why})", "check its index with `pip config list`"
            )
        wheels = sorted(target.glob("*.whl"))
        self._build_env.give({f"wheels/{wheel.name}": wheel for wheel in wheels})
        return [wheel.name for wheel in wheels]

    def _write(self, wanted: Requirements) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        (folder / "requirements.txt").write_text("\n".join(wanted.lines))
        (folder / "constraints.txt").write_text("\n".join(wanted.constraints))
        return folder


def _arguments(wanted: Requirements, folder: str) -> list[str]:
    lists = ["-r", f"{folder}/requirements.txt", "-c", f"{folder}/constraints.txt"]
    return lists if wanted.dependencies else [*lists, "--no-deps"]
