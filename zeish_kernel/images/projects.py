"""A project's environment: the image built from its own files, and the one with the packages that were kept."""

import hashlib
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from zeish_kernel.base import toml
from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import locked
from zeish_kernel.errors import ImageError
from zeish_kernel.images import catalog, stored

LOCK, PYPROJECT, REQUIREMENTS = "uv.lock", "pyproject.toml", "requirements.txt"
PIXI, PIXI_LOCK, ENVIRONMENT_FILES = "pixi.toml", "pixi.lock", ("environment.yml", "environment.yaml")
_SOURCES = (
    LOCK,
    *(PIXI, PIXI_LOCK, *ENVIRONMENT_FILES),
    PYPROJECT,
    ".python-version",
    "setup.py",
    "setup.cfg",
    "requirements*.txt",
    "req*/*.txt",
    "constraints*.txt",
)
LARGEST = 32 << 20


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and path.stat().st_size <= LARGEST


@dataclass
class Record:
    digest: str = ""
    """Of the files that the project's image was built from."""
    base: str = "default"
    """The name of the image that it was built on."""
    kept: dict[str, str] = field(default_factory=dict)
    """Versions, by name."""
    kept_on: str = ""
    """The id of the image that those were added to."""
    imports: list[str] = field(default_factory=list)
    """The modules that its notebooks imported when it was built."""


class Project:
    """Removing one of its two images is all that it takes to go without it."""

    def __init__(self, home: Home, root: Path) -> None:
        self.home, self.root = home, root
        words = re.sub(r"[^a-z0-9]+", "-", root.name.lower()).strip("-")[:32] or "project"
        self.image = f"{words}-{hashlib.sha256(os.fsencode(root)).hexdigest()[:12]}"
        self.kept_image = f"{self.image}-kept"

    @classmethod
    def around(cls, home: Home, folder: Path, root: Path) -> "Project":
        """That of a kernel which starts in `folder`: the nearest that has been built, or else its workspace's."""
        projects = [cls(home, above) for above in (folder, *folder.parents)]
        # A project inside another is one of its own.
        if any(os.path.exists(root / mark) for mark in (".git", PYPROJECT)):
            projects = [project for project in projects if project.root.is_relative_to(root)]
        return next((project for project in projects if project.is_built), cls(home, root))

    @property
    def is_built(self) -> bool:
        return catalog.exists(self.home, self.image)

    @property
    def record(self) -> Record:
        return Record(**stored.load(self._file) or {})

    @property
    def _file(self) -> Path:
        return self.home.path / "images" / "projects" / f"{self.image}.json"

    def update(self, **changes: Any) -> None:
        with locked(self.home.folder("images", "projects") / "lock"):
            stored.save(self._file, {**asdict(self.record), **changes})

    def toml(self, name: str) -> dict[str, Any]:
        """One of its files, which is empty if it is missing."""
        if not (path := self.root / name).is_file() or path.is_symlink():
            return {}
        try:
            return toml.read(path, LARGEST)
        except (OSError, ValueError) as error:
            raise ImageError(f"Can't read {path} ({error})", "correct it, and save it as UTF-8") from None

    def pixi(self) -> dict[str, Any]:
        tools = self.toml(PYPROJECT).get("tool")
        manifest = self.toml(PIXI) or (isinstance(tools, dict) and tools.get("pixi"))
        return manifest if isinstance(manifest, dict) else {}

    def source(self) -> str | None:
        """The file that says what the project needs."""
        for name in (LOCK, PIXI_LOCK, PIXI, *ENVIRONMENT_FILES, REQUIREMENTS):
            if _is_plain(self.root / name):
                return name
        return PYPROJECT if {"project", "build-system"} & self.toml(PYPROJECT).keys() or self.pixi() else None

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in sorted(
            path for pattern in _SOURCES for path in self.root.glob(pattern) if _is_plain(path)
        ):
            digest.update(os.fsencode(path.name) + hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest()

    def plain_image(self, chosen: str) -> str:
        """What its notebooks use, given the `image` setting. Another image that the user names comes first."""
        return self.image if self.is_built and chosen in ("default", self.record.base) else chosen

    def kept(self, plain: str) -> dict[str, str]:
        """The packages that new machines have beyond the image of that name."""
        if not (catalog.exists(self.home, self.kept_image) and catalog.exists(self.home, plain)):
            return {}
        record = self.record
        return record.kept if record.kept_on == catalog.find(self.home, plain).id else {}
