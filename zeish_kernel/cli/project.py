"""`zeish install --project`: builds a project's image from its own files."""

import os
import stat
from collections import Counter
from pathlib import Path

from zeish_guest.workspace.tree import Tree, is_environment, name_of, parent
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.base.sizes import format_size
from zeish_kernel.cli import notebook_imports
from zeish_kernel.errors import ImageError
from zeish_kernel.images.build import builder
from zeish_kernel.images.build import project as steps
from zeish_kernel.images.build.recipes import Recipe
from zeish_kernel.images.projects import Project
from zeish_kernel.settings import roots
from zeish_kernel.workspace import kinds, rules

_LARGEST_OTHER, _LARGEST_PACKAGE, _MOST_BYTES, _MOST_FILES = 1 << 20, 256 << 20, 1 << 30, 20_000
_FEW_TEXTS = 20


def find(home: Home, named: str) -> Project:
    """With no folder named, the project is the one that a kernel started here would have."""
    start = Path(os.path.expanduser(named or ".")).resolve()
    if not start.is_dir():
        raise ImageError(f"{start} is no folder", "give --project the project's folder")
    project = Project(home, start)
    if not project.source():
        project = Project(home, roots.workspace_root(start, ""))
    if roots.is_broad(project.root):
        raise ImageError(f"{project.root} is a home or system folder", "give the project a folder of its own")
    return project


def plan(project: Project, workspace_root: str) -> steps.ProjectPlan:
    # A relative setting starts at a notebook's folder, which isn't known here.
    root = roots.workspace_root(
        project.root, workspace_root if Path(os.path.expanduser(workspace_root)).is_absolute() else ""
    )
    inside = project.root.relative_to(root) if project.root.is_relative_to(root) else Path()
    return steps.plan(project, _code(project.root), str(roots.guest_root(root) / inside))


def _sizes(root: Path) -> dict[str, int]:
    """Of the plain files that enter a workspace."""
    ignores = rules.read_ignores(root)

    def describe(path: str, status: os.stat_result, log: str) -> os.stat_result | None:
        is_folder = stat.S_ISDIR(status.st_mode)
        stays_out = (
            rules.is_never_copied(name_of(path)) or rules.is_private(path) or ignores(path + "/" * is_folder)
        )
        return None if stays_out or (is_folder and is_environment(f"{root}/{path}")) else status

    (tree := Tree(str(root), describe)).close()
    tree.refresh()
    return {path: status.st_size for path, status in tree.entries.items() if stat.S_ISREG(status.st_mode)}


def _code(root: Path) -> dict[str, Path]:
    """Without notebooks and data: a build has the network, and needs none of them."""
    files = _sizes(root)
    texts = Counter(parent(path) for path in files if path.endswith(".txt"))

    def is_needed(path: str, size: int) -> bool:
        if path.endswith((".whl", ".tar.gz", ".lock")):
            return size <= _LARGEST_PACKAGE
        # A few texts in a folder may be requirements or a version, and many are a corpus.
        is_note = path.endswith(".txt") and ("/" not in path or texts[parent(path)] <= _FEW_TEXTS)
        is_data = path.endswith(".ipynb") or (not kinds.danger(path) and not is_note)
        return size <= _LARGEST_OTHER and not is_data

    sizes = {path: size for path, size in files.items() if is_needed(path, size)}
    if len(sizes) > _MOST_FILES or sum(sizes.values()) > _MOST_BYTES:
        raise ImageError(
            f"{root} has more than {_MOST_FILES:,} files or {format_size(_MOST_BYTES)} that may be code",
            "list the folders of data in .zeishignore",
        )
    return {path: root / path for path in sizes}


def build(project: Project, wanted: steps.ProjectPlan, chosen_image: str, progress: Progress) -> None:
    """It goes on the image that the setting names, or else on the one that it was last built on."""
    base = (
        project.record.base
        if chosen_image in ("default", project.image) and project.is_built
        else chosen_image
    )
    digest = project.digest()
    builder.build(project.home, project.image, Recipe(base, project=wanted), progress)
    files = {path: project.root / path for path in _sizes(project.root)}
    project.update(digest=digest, base=base, imports=notebook_imports.find(files))
