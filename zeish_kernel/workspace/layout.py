"""Where the workspace lies, on the host and in the guest, and where each output belongs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.errors import SettingsError
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings.sources import project_root

OUT = "zeish-out"
ELSEWHERE = "_root"
"""In the output folder: what was written outside the notebook's folder, by its path from the root."""
DOWNLOADS = "_downloads"
"""In the output folder: what %download took from outside the workspace."""

_SHARED = {"/tmp", "/var", "/var/tmp", "/home", "/root", "/etc", "/usr", "/opt", "/mnt", "/media", "/srv"}
# The guest has its own files or filesystems there.
_GUESTS_OWN = ("/bin", "/dev", "/etc", "/lib", "/opt", "/proc", "/run", "/sbin", "/sys", "/usr", "/var/lib")


def join(folder: str, name: str) -> str:
    """Paths from the root are text with slashes, and the root itself is empty."""
    return f"{folder}/{name}" if folder and name else folder or name


def within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(f"{folder}/")


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def ancestors(paths: Iterable[str]) -> set[str]:
    """Every folder above any of these, apart from the root."""
    found: set[str] = set()
    for path in paths:
        while (path := parent(path)) and path not in found:
            found.add(path)
    return found


def _is_broad(folder: Path) -> bool:
    return (
        Path.home().resolve().is_relative_to(folder)
        or str(folder) in _SHARED
        or folder.parent == Path("/home")
    )


@dataclass(frozen=True)
class Layout:
    root: Path
    folder: str
    """The notebook's, from the root."""
    name: str
    """The notebook's, without its suffix."""
    broad: bool
    """The root is a home or system folder, of which nothing enters."""

    @classmethod
    def of(cls, runtime: Runtime) -> Layout:
        start = runtime.folder.resolve()
        if chosen := runtime.settings.workspace_root:
            root = (start / Path(chosen).expanduser()).resolve()
            if not root.is_dir():
                raise SettingsError(f"`workspace_root` is {root}, which is no folder", "name one that exists")
            if _is_broad(root):
                raise SettingsError(
                    f"`workspace_root` is {root}, a home or system folder",
                    "name a project's folder inside it",
                )
        else:
            root = project_root(start) or start
            if _is_broad(root) or any(part[0] == "." for part in start.relative_to(root).parts):
                root = start
        folder = "/".join(start.relative_to(root).parts) if start.is_relative_to(root) else ""
        name = runtime.notebook.stem.lstrip(".") if runtime.notebook else ""
        return cls(root, folder, name or "console", _is_broad(root))

    @property
    def guest_root(self) -> str:
        """The same as on the host where it can be, so that absolute paths and breakpoints hold."""
        taken = self.broad or any(self.root.is_relative_to(folder) for folder in _GUESTS_OWN)
        return "/workspace" if taken else str(self.root)

    @property
    def out(self) -> str:
        return join(self.folder, f"{OUT}/{self.name}")

    def output_of(self, path: str) -> str:
        """The name in the output folder of the guest's file at `path`."""
        name = path.removeprefix(f"{self.folder}/")
        if within(parent(path), self.folder) and name.partition("/")[0] not in (ELSEWHERE, DOWNLOADS):
            return name
        return f"{ELSEWHERE}/{path}"

    def place_of(self, output: str) -> str | None:
        """The reverse, for an output that has a place in the guest."""
        first, _, rest = output.partition("/")
        path = rest if first == ELSEWHERE else join(self.folder, output)
        return path if path and self.output_of(path) == output else None
