"""Gives a notebook its project's environment, and says in a line what its user should know of that."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Callable
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.errors import ImageError
from zeish_kernel.images import catalog
from zeish_kernel.images.projects import PYPROJECT, Project
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings, roots
from zeish_kernel.workspace import reports


def choose(home: Home, folder: Path, settings: Settings, say: Callable[[str], None]) -> Project | None:
    """Sets `image` to the project's, if that has been built. It builds nothing."""
    if settings.snapshot:
        return None
    start = folder.resolve()
    project = Project.around(home, start, roots.workspace_root(start, settings.workspace_root))
    settings.image = project.plain_image(settings.image)
    if hint := _hint(project, settings):
        say(hint)
    if kept := project.kept(settings.image):
        names = reports.some([f"{name} {version}" for name, version in kept.items()])
        say(
            f"New kernels of this project have what %vm keep kept: {names}. "
            f"For the plain environment, run `zeish image rm {project.kept_image}` in a terminal."
        )
    elif catalog.exists(home, project.kept_image) and (earlier := project.record.kept):
        say(
            f"The packages kept for this project were added to another image, so this kernel lacks them. Run "
            f"`%pip install {' '.join(earlier)}` and `%vm keep`, or `zeish image rm {project.kept_image}`."
        )
    if settings.image == "default" and catalog.announce_older_default(home):
        say(
            "The default image now also has requests, seaborn, openpyxl, sympy, beautifulsoup4 and pytest. "
            "Yours is older: run `zeish image build default` in a terminal, with any options that you gave it."
        )
    return project


def announce_earlier_build(runtime: Runtime, image_id: str) -> None:
    """Restart Kernel keeps the disk, and so the image under it."""
    project, plain = runtime.project, runtime.settings.image
    if not project or not (plain == project.image or project.record.kept_on):
        return
    names = (name for name in (plain, runtime.image()) if catalog.exists(runtime.home, name))
    if image_id not in {catalog.find(runtime.home, name).id for name in names}:
        runtime.notify(
            "This machine has an earlier build of the project's environment, as a restart keeps its disk. "
            "`%vm reset` gives the present one."
        )


def for_missing_module(runtime: Runtime) -> str | None:
    project = runtime.project
    if project and runtime.settings.image == "default" and not roots.is_broad(project.root):
        with contextlib.suppress(ImageError, OSError):
            return _lacks(project, PYPROJECT) if project.source() == PYPROJECT else None
    return None


def _command(project: Project) -> str:
    return f"`zeish install --project {shlex.quote(str(project.root))}`"


def _lacks(project: Project, source: str) -> str:
    return f"This kernel lacks the packages in {source}, and the project's own: {_command(project)} builds them in."


def _hint(project: Project, settings: Settings) -> str | None:
    if roots.is_broad(project.root) or settings.workspace == "none":
        return None
    try:
        if settings.image == project.image and project.record.digest != project.digest():
            source = project.source()
            return f"This project's {source or 'files'} changed since it was built: run {_command(project)} again."
        # Its mere `dependencies` can wait for an import that fails, but other versions could give other results.
        if settings.image == "default" and (source := project.source()) and source != PYPROJECT:
            return _lacks(project, source)
    except (ImageError, OSError) as error:
        return f"The project's environment wasn't checked. {error}"
    return None
