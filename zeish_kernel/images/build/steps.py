"""The steps of a recipe, run in a build environment."""

import re
from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images.build import interpreter, project, requirements, system_packages
from zeish_kernel.images.build.build_env import BuildEnv
from zeish_kernel.images.build.recipes import Recipe
from zeish_kernel.images.build.requirements import Requirements
from zeish_kernel.images.build.wheels import Pip

# The guest's code hooks into ipykernel, and has been tried with these.
_OLDEST_IPYKERNEL, _UNKNOWN_IPYKERNEL = (6, 29), (8,)
_KERNEL_NEEDS = {"ipykernel": "ipykernel>=6.29,<8", "cloudpickle": "cloudpickle"}
_APT_NAME = re.compile(r"[a-z0-9][\w+.:~=/*-]*")
# The root is read-only under each machine, so every new one would compile these again.
_COMPILE = """
import compileall, os, sys
for folder in sys.path:
    if os.path.isdir(folder) and folder != os.getcwd():
        compileall.compile_dir(folder, quiet=2, workers=0)
"""
# What root has added to a user's environment would keep that user from upgrading a package.
_HAND_OVER = """
import os, site, sys
for folder in filter(os.path.isdir, sys.path):
    owner = os.stat(folder)
    for parent, _, names in os.walk(folder) if owner.st_uid else ():
        if folder in site.getsitepackages() or parent.endswith("/__pycache__"):
            for path in [parent, *(os.path.join(parent, name) for name in names)]:
                if not os.lstat(path).st_uid:
                    os.lchown(path, owner.st_uid, owner.st_gid)
"""


@dataclass(frozen=True)
class Plan:
    """A recipe with its host files read, so that a mistake in them shows before the slow work."""

    recipe: Recipe
    pip_runs: list[Requirements]
    mirrored_version: tuple[int, ...] | None


def plan(recipe: Recipe, progress: Progress) -> Plan:
    for name in recipe.apt:
        if not _APT_NAME.fullmatch(name):
            raise ImageError(f"{name!r} is no Debian package's name", "give --apt names, such as `ffmpeg`")
    runs, version = requirements.gather(recipe.pip, recipe.requirements), None
    if recipe.mirror:
        version, pins = requirements.mirror(recipe.mirror, recipe.without, progress)
        runs = [pins, *runs] if pins.lines else runs
    return Plan(recipe, runs, version)


def carry_out(home: Home, build_env: BuildEnv, plan: Plan, wanted_python: str | None, folder: Path) -> str:
    """Run every step. Returns the guest path of a Python that can run a kernel."""
    if plan.recipe.apt:
        system_packages.install_with_apt(build_env, plan.recipe.apt)
    if plan.pip_runs:
        python, pip = _with_pip(home, build_env, wanted_python, folder)
        if (theirs := plan.mirrored_version) and theirs != python.version[:2]:
            build_env.progress(
                f"The environment has Python {theirs[0]}.{theirs[1]} and the image {python.version[0]}."
                f"{python.version[1]}: to match it, build --from python:{theirs[0]}.{theirs[1]}-slim"
            )
        for run in plan.pip_runs:
            pip.install(run)
    if plan.recipe.project:
        wanted_python = project.install(
            build_env,
            lambda path: _with_pip(home, build_env, path or wanted_python, folder)[0],
            plan.recipe.project,
        )
    if plan.recipe.pins:
        pip_install = [_with_pip(home, build_env, wanted_python, folder)[0].path, "-m", "pip", "install"]
        build_env.run(
            "Installing Python packages",
            [*pip_install, "--no-compile", "--no-deps", "--", *plan.recipe.pins],
            "uninstall the package that your index lacks, or that needs a compiler",
        )
    for command in plan.recipe.run:
        build_env.run(f"Running `{command[:50]}`", ["/bin/sh", "-c", command], "correct the --run command")

    # Only now, because any step may have brought or replaced the Python.
    python, pip = _with_pip(home, build_env, wanted_python, folder)
    if missing := kernel_needs(python, build_env.progress):
        pip.install(Requirements(missing))
    with build_env.owners_unseen():
        build_env.run(
            "Compiling Python files", [python.path, "-Wignore", "-c", _COMPILE], "repair the image's Python"
        )
    build_env.run(
        "Checking that ipykernel loads",
        [python.path, "-c", "import ipykernel.kernelapp, cloudpickle"],
        "add the library that it lacks with --apt or --run, or a working version with --pip",
    )
    build_env.run("Setting the packages' owner", [python.path, "-c", _HAND_OVER], "repair the image's Python")
    return python.path


def kernel_needs(python: interpreter.Interpreter, progress: Progress) -> list[str]:
    """The requirements that it doesn't meet."""
    usable = set(python.modules)
    if python.ipykernel and not _OLDEST_IPYKERNEL <= python.ipykernel < _UNKNOWN_IPYKERNEL:
        found = ".".join(map(str, python.ipykernel))
        progress(f"Replacing the image's ipykernel {found}, as a kernel needs {_KERNEL_NEEDS['ipykernel']}")
        usable.discard("ipykernel")
    return [line for name, line in _KERNEL_NEEDS.items() if name not in usable]


def _with_pip(
    home: Home, build_env: BuildEnv, wanted: str | None, folder: Path
) -> tuple[interpreter.Interpreter, Pip]:
    python = interpreter.find(build_env, wanted)
    pip = Pip(home, build_env, python, folder)
    if "pip" not in python.modules:
        pip.seed()
    return python, pip
