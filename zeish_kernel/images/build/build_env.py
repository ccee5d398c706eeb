"""Where a build's steps run: a confined place whose root is the image being made."""

import socket
import stat
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images.accounts import ROOT
from zeish_kernel.images.folders import Listing
from zeish_kernel.images.programs import last_words
from zeish_kernel.images.tree import Node, Tree, check_storable, lineage
from zeish_kernel.indexes.host import HostIndexes

INPUTS = "/dev/.build"
"""Where steps find the files that `give` hands in. /dev is never part of an image."""
ROOT_AREA = "root"
MOUNTED = "mounted"
"""The one entry of a mount's tree."""
SYSTEM_FOLDERS = ("dev", "proc", "sys")
_PIECE = 20_000  # characters that fit in one argument, however they are quoted
_MOST_LINES = 200_000  # a lock has a line for each hash

Serve = Callable[[socket.socket], AbstractContextManager[None]]
"""Runs the proxy on a listening socket."""


@dataclass(frozen=True)
class Mount:
    """Files that a step sees and the image doesn't keep."""

    target: str
    node: Node
    writable: bool = False
    save_to: Path | None = None
    """Where to write them afterwards, as a layer."""


class BuildEnv(ABC):
    """It keeps files in *areas*: one for the image's root, and one for each mount."""

    proxy: ClassVar[str]
    """Steps have no network but an HTTP proxy, which they find at this HOST:PORT."""
    indexes: HostIndexes

    def __init__(self, tree: Tree, folder: Path, progress: Progress) -> None:
        self.tree = tree
        """The root filesystem, as of the last `commit`."""
        self.progress = progress
        self.user = ROOT
        self.defaults: dict[str, str] = {}
        self.overrides: dict[str, str] = {}
        """Variables that lie under and over those of a step."""
        self.env: dict[str, str] = {}
        self.image_env: dict[str, str] = {}
        """The variables that the image keeps. `env` has those of the build besides."""
        self.workdir = "/"
        self._folder = folder
        self._shows_owners = True
        self._listing: Listing | None = None
        self._mounts: list[tuple[str, str, bool]] = []
        """Each one's area, its real target, and whether it is writable."""
        self._stubs: list[str] = []

    @abstractmethod
    def give(self, files: Mapping[str, Path]) -> None:
        """Make host files readable under `INPUTS`, by these relative names."""

    @abstractmethod
    def _execute(self, argv: list[str], on_line: Callable[[bytes], None]) -> int: ...

    @abstractmethod
    def _put(self, area: str, layer: Tree) -> None:
        """Write entries over those that are there."""

    @abstractmethod
    def _list(self, area: str) -> Listing: ...

    @abstractmethod
    def _fetch(self, area: str, paths: list[str]) -> AbstractContextManager[Tree]:
        """The entries at these listed paths, which come sorted and with all the folders above them."""

    @abstractmethod
    def _remove(self, area: str, path: str) -> None:
        """Delete a listed path, with all that it holds."""

    @abstractmethod
    def close(self) -> None:
        """End whatever still runs."""

    def execute(self, argv: list[str], on_line: Callable[[bytes], None]) -> int:
        """Run a program as `user`, with `env` and in `workdir`. Returns its exit status."""
        self._mark()
        return self._execute(argv, on_line)

    def add(self, layer: Tree) -> None:
        """Bring in what the caller has put into `tree` since the last `commit`."""
        self._put(ROOT_AREA, layer)
        self._listing = None

    def commit(self, layer: Path) -> None:
        """Write what steps have changed since the last time as a layer, and stack that on `tree`."""
        before, after = self._mark(), self._list(ROOT_AREA)
        filled = Counter(path.rpartition("/")[0] for path in after)
        for stub in sorted(set(self._stubs), reverse=True):
            if stub in after and not filled[stub]:
                self._remove(ROOT_AREA, stub)
                del after[stub]
                filled[stub.rpartition("/")[0]] -= 1
        self._export(ROOT_AREA, before, after, layer)
        self.tree.apply(layer)
        self._listing, self._stubs = after, []

    def finish(self) -> Tree:
        """The root filesystem as the steps left it. No step may follow."""
        self.commit(self._folder.with_suffix(".tar"))
        self.close()
        return self.tree

    @contextmanager
    def mounted(self, mounts: Sequence[Mount]) -> Iterator[None]:
        """For the steps within. `commit` then takes away the mount points that had to be made."""
        self._mark()
        trees = {"": (ROOT_AREA, self.tree)}
        placed = sorted(((self.tree.real(mount.target), mount) for mount in mounts), key=lambda each: each[0])
        for number, (target, mount) in enumerate(placed):
            if target.partition("/")[0] in ("", *SYSTEM_FOLDERS):
                raise ImageError(f"A step can't have a mount at /{target}", "choose another target")
            outer = max((each for each in ("", *lineage(target)[:-1]) if each in trees), key=len)
            # bubblewrap would follow a link in a target while it still sees the host.
            area, tree = trees[outer]
            inner = tree.real(target.replace(outer, MOUNTED, 1) if outer else target)
            if outer and not inner.startswith(f"{MOUNTED}/"):
                raise ImageError(
                    f"The mount at /{target} leads out of the one at /{outer}", "choose another target"
                )
            point = tree.part([inner])
            if point.get(inner) is None:
                self._stubs += [path for path in lineage(inner) if not outer and point.get(path) is None]
                point.put(inner, Node(stat.S_IFDIR if mount.node.is_folder else stat.S_IFREG))
                self._put(area, point)
            target = inner.replace(MOUNTED, outer, 1) if outer else inner
            trees[target] = f"mount-{number}", Tree(Node(stat.S_IFDIR, children={MOUNTED: mount.node}))
            self._put(*trees[target])
            self._mounts.append((trees[target][0], f"/{target}", mount.writable))
        yield
        for (area, _, _), (_, mount) in zip(self._mounts, placed, strict=True):
            if mount.save_to:
                self._export(area, {}, self._list(area), mount.save_to)
            self._remove(area, MOUNTED)
        self._mounts = []

    @contextmanager
    def owners_unseen(self) -> Iterator[None]:
        """For our own steps that look at many files and at no owner. `stat` is then faster, and may say root."""
        self._shows_owners = False
        try:
            yield
        finally:
            self._shows_owners = True

    def _mark(self) -> Listing:
        if self._listing is None:
            self._listing = self._list(ROOT_AREA)
        return self._listing

    def _export(self, area: str, before: Listing, after: Listing, file: Path) -> None:
        changed = [path for path in after if after[path] != before.get(path) and path not in SYSTEM_FOLDERS]
        gone = [path for path in before if path not in after]
        folders = {path.rpartition("/")[0] for path in changed + gone}
        wanted = {*changed, *(each for folder in folders for each in lineage(folder) if each in after)}
        first_names: dict[Hashable, str] = {}
        for path in sorted(wanted):
            check_storable(path)
            first_names.setdefault(after[path][0], path)
        with self._fetch(area, list(first_names.values())) as layer, file.open("wb") as out:
            for path in wanted:
                if (first := first_names[after[path][0]]) != path:
                    layer.link(path, first)
                node, old = layer.get(path, follow=False), self.tree.get(path, follow=False)
                # Steps don't see extended attributes.
                if node and old and old.mtime == node.mtime:
                    node.xattrs = old.xattrs
            kept = {"", *(path for path, node in layer.walk() if node.is_folder)}
            for path in gone:
                if path.rpartition("/")[0] in kept:
                    layer.hide(path)
            layer.write_tar(out)

    def set_env(self, variables: Mapping[str, str]) -> None:
        self.env = {**self.defaults, **variables, **self.overrides}

    def extend_image_env(self, variables: Mapping[str, str]) -> None:
        self.image_env.update(variables)
        self.env.update(variables)

    def write(self, path: str, lines: Sequence[str]) -> str:
        """Make a text file in the image, and return its path."""
        text = "".join(f"{line}\n" for line in lines)
        for start in range(0, len(text) or 1, _PIECE):
            script = f'mkdir -p "${{0%/*}}" && printf %s "$1" {">>" if start else ">"} "$0"'
            if self.attempt(["/bin/sh", "-c", script, path, text[start : start + _PIECE]])[0]:
                raise ImageError(f"The build can't write {path}", "check that the host has room")
        return path

    def read(self, path: str) -> list[str]:
        """The lines of a short text file in the image."""
        lines: deque[bytes] = deque(maxlen=_MOST_LINES)
        if self.execute(["cat", path], lines.append) or len(lines) == _MOST_LINES or b"\0" in b"".join(lines):
            raise ImageError(
                f"The build's {path} can't be read, or has {_MOST_LINES:,} lines", "list fewer packages"
            )
        return b"".join(lines).decode(errors="replace").splitlines()

    def attempt(self, argv: list[str], title: str | None = None) -> tuple[int, str]:
        """The exit status and the end of the output. With a title, output shows as progress."""
        tail: deque[bytes] = deque(maxlen=200)

        def on_line(line: bytes) -> None:
            tail.append(line)
            if title and line.strip():
                self.progress(f"{title}: {last_words(line)[:160]}")

        if title:
            self.progress(title)
        return self.execute(argv, on_line), b"".join(tail).decode(errors="replace")

    def run(self, title: str, argv: list[str], cure: str) -> None:
        status, output = self.attempt(argv, title)
        if status:
            raise ImageError(f"{title} failed with status {status} ({last_words(output, 6)})", cure)
