"""Python requirements, from the command line, from files, or from an environment to mirror."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from zeish_kernel.base.progress import Progress
from zeish_kernel.base.text import read_text
from zeish_kernel.errors import ImageError
from zeish_kernel.images.build.build_env import INPUTS
from zeish_kernel.images.programs import last_words

_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*(\S.*)")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_MAX_NESTING = 16
_LIST_PACKAGES = """
import importlib.metadata, json, sys
print(json.dumps([sys.version_info[:2], [
    [d.metadata["Name"], d.version, d.read_text("direct_url.json"), d.read_text("INSTALLER") or ""]
    for d in importlib.metadata.distributions() if d.metadata["Name"]
]]))
"""


@dataclass
class Requirements:
    """One run of pip. Lines are those of a requirements file, and name no host path."""

    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    files: dict[str, Path] = field(default_factory=dict)
    """The local wheels and source archives that lines name, by their names under `INPUTS`."""
    dependencies: bool = True

    def add(self, line: str, folder: Path) -> None:
        """Add a requirement. A path in it is relative to `folder`."""
        local = re.sub(r"^(-e|--editable)[\s=]*", "", line)
        if "://" not in local and local.endswith(_ARCHIVES):
            file = folder / Path(os.path.expanduser(local))
            if not file.is_file():
                raise ImageError(f"There is no {file}", "correct the requirement")
            self.files[f"local/{file.name}"] = file
            line = f"{INPUTS}/local/{file.name}"
        elif local.startswith((".", "/", "~")) or "file:" in local:
            raise ImageError(
                f"The requirement {line!r} is a host folder, which a build can't see",
                "make a wheel of it with `pip wheel --no-deps`, and name that file",
            )
        self.lines.append(line)

    def include(self, file: Path, *, constraints: bool = False, depth: int = 0) -> None:
        """Add a requirements file, and those that it includes."""
        if depth > _MAX_NESTING:
            raise ImageError(f"{file} includes itself", "remove the loop")
        try:
            text = read_text(file)
        except (OSError, ValueError) as error:
            raise ImageError(f"Can't read {file} ({error})", "give a requirements file") from error
        for line in text.replace("\\\n", " ").split("\n"):
            line = re.sub(r"(^|\s)#.*", "", line).strip()
            if (nested := _INCLUDE.fullmatch(line)) and "://" not in line:
                limits = constraints or nested[1] in ("-c", "--constraint")
                self.include(file.parent / nested[2], constraints=limits, depth=depth + 1)
            elif line and constraints:
                self.constraints.append(line)
            elif line:
                self.add(line, file.parent)


def gather(specifiers: Iterable[str], files: Iterable[Path]) -> list[Requirements]:
    """The runs of pip that install all of these."""
    listed = Requirements()
    for file in files:
        listed.include(file)
    # One hash makes pip demand a hash of everything in the same run.
    loose = Requirements() if any("--hash" in line for line in listed.lines) else listed
    for specifier in specifiers:
        loose.add(specifier, Path.cwd())
    return [run for run in ([listed] if loose is listed else [listed, loose]) if run.lines]


def current_python() -> str:
    """The Python of the active environment, which needn't be the one that this package is installed in."""
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := os.environ.get(variable):
            return f"{prefix}/bin/python"
    return shutil.which("python3") or sys.executable


def mirror(python: str, without: Collection[str], progress: Progress) -> tuple[tuple[int, ...], Requirements]:
    """A host Python's version, and its packages at their exact versions."""
    try:
        done = subprocess.run([python, "-I", "-c", _LIST_PACKAGES], capture_output=True, text=True)
    except OSError as error:
        raise ImageError(f"Can't run {python} ({error.strerror})", "give --from-env a Python") from error
    if done.returncode:
        raise ImageError(f"{python} can't list its packages ({last_words(done.stderr)})", "give another")
    version, packages = json.loads(done.stdout.splitlines()[-1])
    seen = {"pip", "zeish-kernel", *map(_canonical, without)}
    pins = Requirements(dependencies=False)
    for name, release, origin, installer in packages:
        if _canonical(name) in seen:
            continue
        seen.add(_canonical(name))
        # conda records the folder that it built in as every package's origin.
        if origin and installer.strip() != "conda":
            progress(f"Leaving out {name}, which was not installed from an index")
        else:
            pins.lines.append(f"{name}=={release.partition('+')[0]}")
    pins.lines.sort(key=str.lower)
    return tuple(version), pins


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
