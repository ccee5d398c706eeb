"""Installs a project's dependencies and its own package. All of it runs confined, since a build backend is code."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.errors import ImageError
from zeish_kernel.images.build.build_env import INPUTS, BuildEnv
from zeish_kernel.images.projects import LOCK, PYPROJECT, REQUIREMENTS, Project

_SCRATCH = "/tmp/zeish-project"
_WRITE_PATHS = """
import pathlib, site, sys
pathlib.Path(site.getsitepackages()[0], "zeish-project.pth").write_text("\\n".join(sys.argv[1:]) + "\\n")
"""
# The guest gets the files from the workspace. A copy in the image would outlast their deletion.
# The folders on Python's path stay, empty: the template's Python starts with no workspace, and drops any it misses.
_REMOVE_COPY = """
import pathlib, shutil, sys
needed = [path for path in map(pathlib.Path, sys.path) if path.is_relative_to(sys.argv[1]) and path.is_dir()]
for folder in sys.argv[1:]:
    shutil.rmtree(folder)
for path in (pathlib.Path(sys.argv[1]), *needed):
    path.mkdir(parents=True, exist_ok=True)
"""


@dataclass(frozen=True)
class ProjectPlan:
    source: str
    files: Mapping[str, Path]
    """Those that a build may read, by their paths from the root."""
    folder: str
    """Where the guest has the root, which an editable install records."""
    dependencies: tuple[str, ...]
    """From `pyproject.toml`, where neither a lock nor a build backend supplies them."""
    is_package: bool


def plan(project: Project, files: Mapping[str, Path], folder: str) -> ProjectPlan:
    if not (source := project.source()):
        raise ImageError(
            f"{project.root} has no {LOCK}, no {REQUIREMENTS} and no {PYPROJECT} that declares a project",
            "list the packages in one, or name the project's folder after --project",
        )
    if source not in files:
        raise ImageError(
            f"{project.root / source} doesn't enter the workspace", "take it out of .zeishignore"
        )
    declared = project.pyproject()
    is_package = "build-system" in declared or "setup.py" in files
    table = declared.get("project", {})
    needs = table.get("dependencies", []) if isinstance(table, dict) else None
    if not isinstance(needs, list) or not all(isinstance(line, str) for line in needs):
        raise ImageError(
            f"The `dependencies` in {project.root / PYPROJECT} can't be read",
            'give a list, as in ["pandas>=2"]',
        )
    return ProjectPlan(
        source, files, folder, () if is_package or source == LOCK else tuple(needs), is_package
    )


def install(build_env: BuildEnv, python: str, wanted: ProjectPlan) -> None:
    pip = [python, "-m", "pip", "install", "--no-compile"]
    build_env.give({f"project/{name}": file for name, file in wanted.files.items()})
    copy = 'mkdir -p "$2" "$3" && cp -R "$1/." "$2"'
    build_env.run(
        "Copying the project's code",
        ["/bin/sh", "-c", copy, "sh", f"{INPUTS}/project", wanted.folder, _SCRATCH],
        "check that the host has room",
    )
    outer = build_env.workdir, build_env.env
    # The history is hidden, as in the workspace, so a version can't come from git's tags.
    build_env.workdir, build_env.env = wanted.folder, {**build_env.env, "SETUPTOOLS_SCM_PRETEND_VERSION": "0"}
    arguments = ["-e", "."] if wanted.is_package else []
    if wanted.source == LOCK:
        arguments += ["--no-deps", "-r", _export_lock(build_env, pip)]
    elif wanted.source == REQUIREMENTS:
        # A run of its own, as one hash in that file would make pip demand a hash of the project too.
        _pip(build_env, [*pip, "-r", REQUIREMENTS], wanted.source)
    if arguments or wanted.dependencies:
        _pip(build_env, [*pip, *arguments, "--", *wanted.dependencies], wanted.source)
    build_env.workdir, build_env.env = outer
    if not wanted.is_package:
        has_src = any(name.startswith("src/") for name in wanted.files)
        paths = [f"{wanted.folder}/src"] * has_src + [wanted.folder]
        build_env.run(
            "Making the project importable", [python, "-c", _WRITE_PATHS, *paths], "repair the image's Python"
        )
    build_env.run(
        "Removing the copy of the project",
        [python, "-c", _REMOVE_COPY, wanted.folder, _SCRATCH],
        "check that the host has room",
    )


def _pip(build_env: BuildEnv, command: list[str], source: str) -> None:
    build_env.run(
        "Installing the project's packages",
        command,
        f"check {source}. For a compiler or another Python, add --image with one that `zeish image build` made",
    )


def _export_lock(build_env: BuildEnv, pip: list[str]) -> str:
    """The lock names the files of its author's index. As versions alone, they come from the user's."""
    build_env.run(
        "Installing uv", [*pip, "--target", _SCRATCH, "uv"], "check pip's index with `pip config list`"
    )
    listed = f"{_SCRATCH}/locked.txt"
    options = [
        "--frozen",
        "--no-emit-project",
        "--no-hashes",
        "--no-cache",
        "--quiet",
        "--output-file",
        listed,
    ]
    build_env.run(
        f"Reading {LOCK}", [f"{_SCRATCH}/bin/uv", "export", *options], "write it again with `uv lock`"
    )
    return listed
