"""Installs a project's dependencies and its own package. All of it runs confined, since a build backend is code."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from zeish_kernel.base.text import host_setting
from zeish_kernel.errors import ImageError
from zeish_kernel.images.build import conda, conda_files, pixi_files, uv_lock
from zeish_kernel.images.build.build_env import INPUTS, BuildEnv
from zeish_kernel.images.build.conda_files import CondaEnvironment
from zeish_kernel.images.build.interpreter import Interpreter
from zeish_kernel.images.projects import (
    ENVIRONMENT_FILES,
    LOCK,
    PIXI,
    PIXI_LOCK,
    PYPROJECT,
    REQUIREMENTS,
    Project,
)
from zeish_kernel.indexes import conda as conda_settings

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
    python: SpecifierSet
    """The versions that it runs on."""
    extra_indexes: uv_lock.ExtraIndexes
    conda: CondaEnvironment | None
    channels: conda_settings.Channels


def plan(project: Project, files: Mapping[str, Path], folder: str) -> ProjectPlan:
    if not (source := project.source()):
        raise ImageError(
            f"{project.root} has no {LOCK}, {REQUIREMENTS}, environment.yml or pixi.toml, "
            f"and no {PYPROJECT} that declares a project",
            "list the packages in one, or name the project's folder after --project",
        )
    if source not in files:
        raise ImageError(
            f"{project.root / source} doesn't enter the workspace", "take it out of .zeishignore"
        )
    declared, lock = project.toml(PYPROJECT), project.toml(LOCK)
    is_package = "build-system" in declared or "setup.py" in files
    table = declared.get("project", {})
    needs = table.get("dependencies", []) if isinstance(table, dict) else None
    if not isinstance(needs, list) or not all(isinstance(line, str) for line in needs):
        raise ImageError(
            f"The `dependencies` in {project.root / PYPROJECT} can't be read",
            'give a list, as in ["pandas>=2"]',
        )
    versions = lock.get("requires-python") or table.get("requires-python", "")
    try:
        python = SpecifierSet(str(versions)) & _chosen_python(project)
    except InvalidSpecifier:
        raise ImageError(f"`requires-python` can't be {versions!r:.80}", 'write it as in ">=3.11"') from None
    source, environment = _conda_environment(project, source)
    is_locked = source == LOCK or bool(environment and environment.locked)
    dependencies = () if is_package or is_locked else tuple(needs)
    extra = uv_lock.extra_indexes(lock, declared, project.toml("uv.toml"))
    return ProjectPlan(
        source, files, folder, dependencies, is_package, python, extra, environment, conda_settings.read()
    )


def _chosen_python(project: Project) -> SpecifierSet:
    """By `.python-version`, if that names one that a kernel runs on."""
    file = project.root / ".python-version"
    found = file.is_file() and re.search(r"^\W*(?:cpython[-@])?(3\.\d\d)\b", host_setting(file), re.M)
    return SpecifierSet(f"=={found[1]}.*" if found else "")


def _conda_environment(project: Project, source: str) -> tuple[str, CondaEnvironment | None]:
    """With the file that it comes from."""
    try:
        if source in ENVIRONMENT_FILES:
            return source, conda_files.read(project.root / source)
        if source not in (PIXI_LOCK, PIXI) and not (source == PYPROJECT and project.pixi()):
            return source, None
        unlocked = pixi_files.manifest(project.pixi(), project.toml(PYPROJECT))
        if source == PIXI_LOCK and (locked := pixi_files.lock(project.root / source, unlocked)):
            return source, locked
        return PIXI if project.toml(PIXI) else PYPROJECT, unlocked
    except (OSError, ValueError) as error:
        raise ImageError(
            f"Can't read {project.root / source} ({error})", "correct it, and save it as UTF-8"
        ) from None


def install(build_env: BuildEnv, with_pip: Callable[[str | None], Interpreter], wanted: ProjectPlan) -> str:
    """`with_pip` readies the Python at a path, or the image's. Returns the path of the project's."""
    build_env.give({f"project/{name}": file for name, file in wanted.files.items()})
    copy = 'mkdir -p "$2" "$3" && cp -R "$1/." "$2"'
    build_env.run(
        "Copying the project's code",
        ["/bin/sh", "-c", copy, "sh", f"{INPUTS}/project", wanted.folder, _SCRATCH],
        "check that the host has room",
    )
    _give_versions(build_env, wanted)
    outer, build_env.workdir = build_env.workdir, wanted.folder
    python = _python(build_env, with_pip, wanted)
    # By default pip would clone an editable dependency into the project's copy.
    pip = [python, "-m", "pip", "install", "--no-compile", "--src=/opt/project-src"]
    alone = ["--no-deps"] * (wanted.source == LOCK or bool(wanted.conda and wanted.conda.locked))
    # A run for each list, as one hash in a file would make pip demand a hash of the project too.
    runs = uv_lock.pip_runs(build_env, pip, wanted.extra_indexes, _SCRATCH) if wanted.source == LOCK else []
    if wanted.source == REQUIREMENTS:
        runs.append([*pip, "-r", REQUIREMENTS])
    if wanted.conda and wanted.conda.pip:
        runs += [
            uv_lock.only_from(build_env, url, [*pip, "--no-deps", line])
            for url, line in wanted.conda.pip_indexes
        ]
        lines = [
            re.sub(r"https?://\S+", lambda url: build_env.indexes.disguised(url[0]), line)
            for line in wanted.conda.pip
        ]
        runs.append([*pip, *alone, "-r", build_env.write(f"{wanted.folder}/.zeish-pip.txt", lines)])
    if wanted.is_package or wanted.dependencies:
        runs.append([*pip, *alone, *["-e", "."] * wanted.is_package, "--", *wanted.dependencies])
    for command in runs:
        cure = f"check {wanted.source}. For a compiler, add --image with one that `zeish image build` made"
        build_env.run("Installing the project's packages", command, cure)
    build_env.workdir = outer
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
    return python


def _python(build_env: BuildEnv, with_pip: Callable[[str | None], Interpreter], wanted: ProjectPlan) -> str:
    """The image's, unless the project has a conda environment, or doesn't run on that version."""
    found, environment = with_pip(None), wanted.conda
    if not environment and wanted.python.contains(version := ".".join(map(str, found.version))):
        return found.path
    if not environment:
        build_env.progress(f"The project needs Python {wanted.python}, and the image has {version}")
        environment = CondaEnvironment((conda_settings.FORGE, "nodefaults"), (f"python {wanted.python}",))
    conda.create(build_env, found.path, environment, wanted.channels, wanted.source)
    try:
        return with_pip(f"{conda.PREFIX}/bin/python").path
    except ImageError as error:
        raise ImageError(error.cause, f"ask for Python 3.10 or later in {wanted.source}") from None


def _give_versions(build_env: BuildEnv, wanted: ProjectPlan) -> None:
    """Git's history is hidden, so a version can't come from its tags. Such a backend then reads a source archive's."""
    for name, file in wanted.files.items():
        path = PurePosixPath(name)
        if path.name in (PYPROJECT, "setup.py") and re.search(
            "setuptools[-_]scm|hatch-vcs", text := host_setting(file)
        ):
            named = re.search(r"""\bname\s*=\s*["']([\w.-]+)""", text.partition("[project]")[2] or text)
            lines = ["Metadata-Version: 2.1", f"Name: {named[1] if named else 'project'}", "Version: 0"]
            build_env.write(f"{wanted.folder}/{path.with_name('PKG-INFO')}", lines)
