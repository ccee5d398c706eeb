"""Where the workspace lies, on the host and in the guest, and where each output belongs."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from zeish_guest.workspace.tree import join, parent, within
from zeish_kernel.settings import roots

OUT = "zeish-out"
ELSEWHERE = "_root"
"""In the output folder: what was written outside the notebook's folder, by its path from the root."""
DOWNLOADS = "_downloads"
"""In the output folder: what %download took from outside the workspace."""
EARLIER = "_earlier"
"""In the output folder: the versions that a cell or an undo has displaced."""
OURS = ".zeish"
"""In the output folder: what is held and is no file. No guest may use a name that begins so."""
BRANCH = "branch "
"""How the ledger's name for a notebook's clone begins."""
_RESERVED = (ELSEWHERE, DOWNLOADS, EARLIER)


def split_output(source: str) -> tuple[str, str] | None:
    """For a path in or at an output folder: that folder, and the name within it."""
    above, found, rest = f"/{source}".partition(f"/{OUT}/")
    notebook, _, name = rest.partition("/")
    return (f"{above}/{OUT}/{notebook}"[1:], name) if found else None


def _from_root(root: Path, folder: Path) -> str:
    return "/".join(folder.relative_to(root).parts) if folder.is_relative_to(root) else ""


def _name(notebook: Path | None) -> str:
    return (notebook.stem.lstrip(".") if notebook else "") or "console"


@dataclass(frozen=True)
class Layout:
    root: Path
    folder: str
    """The notebook's, from the root."""
    name: str
    """The notebook's, without its suffix."""
    broad: bool
    """The root is a home or system folder, of which nothing enters."""
    trunk: str = ""
    """For a notebook's clone, that notebook's output folder."""

    @classmethod
    def of(cls, folder: Path, notebook: Path | None, chosen_root: str) -> Layout:
        root = roots.workspace_root(start := folder.resolve(), chosen_root)
        return cls(root, _from_root(root, start), _name(notebook), roots.is_broad(root))

    def for_notebook(self, notebook: Path) -> Layout:
        return replace(self, folder=_from_root(self.root, notebook.parent), name=_name(notebook))

    def for_branch(self, notebook: str, branch: str) -> Layout:
        """That of a clone of the notebook with this name."""
        trunk = replace(self, name=notebook.lstrip(".") or "console")
        return replace(self, name=f"{trunk.name}@{branch}", trunk=trunk.out)

    def is_trunk_of(self, out: str) -> bool:
        return out.startswith(f"{self.out}@") and not self.trunk

    def of_owner(self, out: str) -> Layout:
        """That of the project's notebook which has this output folder."""
        return replace(self, folder=parent(parent(out)), name=out.rpartition("/")[2])

    @property
    def guest_root(self) -> str:
        """The same as on the host where it can be, so that absolute paths and breakpoints hold."""
        return roots.guest_root(self.root)

    @cached_property
    def out(self) -> str:
        return join(self.folder, f"{OUT}/{self.name}")

    def output_of(self, path: str) -> str:
        """The name in the output folder of the guest's file at `path`."""
        name = path.removeprefix(f"{self.folder}/")
        if within(parent(path), self.folder) and name.partition("/")[0] not in _RESERVED:
            return name
        return f"{ELSEWHERE}/{path}"

    def place_of(self, output: str) -> str | None:
        """The reverse, for an output that has a place in the guest."""
        first, _, rest = output.partition("/")
        path = rest if first == ELSEWHERE else join(self.folder, output)
        return path if path and (first == ELSEWHERE or self.output_of(path) == output) else None

    def source_of(self, path: str) -> str:
        """Like `output_of`, from the root."""
        return f"{self.out}/{self.output_of(path)}"

    def marker_of(self, path: str) -> str:
        """Like `source_of`, for what is held and is no file."""
        name = self.output_of(path).encode(errors="surrogatepass")
        return f"{self.out}/{OURS}/{sha256(name).hexdigest()[:32]}"

    def from_notebook(self, path: str) -> str:
        """A path from the root, as a cell would write it."""
        return posixpath.relpath(f"/{path}", f"/{self.folder}")
