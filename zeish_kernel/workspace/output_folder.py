"""What `add` keeps in a notebook's output folder beside the outputs: links, and versions that were replaced."""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import shutil

from zeish_kernel.workspace import beneath
from zeish_kernel.workspace.beneath import Folder, name_of
from zeish_kernel.workspace.layout import EARLIER, Layout, parent
from zeish_kernel.workspace.ledger import Ledger
from zeish_kernel.workspace.tree import version_of

_HELD = ".undo"


class OutputFolder:
    """A path here is a file's place, where the guest has it. A source is where it lies on the host."""

    def __init__(self, layout: Layout, ledger: Ledger) -> None:
        self._layout, self._root, self._ledger = layout, layout.root, ledger

    def ignore_in_git(self) -> None:
        """The user's own `.gitignore` there stays, so an empty one turns this off."""
        top, flags = parent(self._layout.out), os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with (
            contextlib.suppress(OSError),
            Folder(self._root, top, create=True) as folder,
            open(folder.open(".gitignore", flags), "w") as file,
        ):
            file.write("# Made by zeish. Empty this file to commit outputs.\n*\n")

    def _target(self, path: str) -> str:
        return posixpath.relpath(f"/{path}", f"/{parent(self._layout.source_of(path))}")

    def is_link(self, folder: Folder, path: str) -> bool:
        """Whether what has this output's name in `folder` is our link to its place."""
        return folder.target(name_of(path)) == self._target(path)

    def link(self, path: str) -> None:
        """Let an output that lies in place be read from here too, unless its name is taken or links can't be made."""
        source = self._layout.source_of(path)
        with contextlib.suppress(OSError), Folder(self._root, parent(source), create=True) as folder:
            folder.link(name_of(path), self._target(path))

    def relink(self, path: str) -> None:
        """Mend an output's link, if it has one, after the folder has moved."""
        with contextlib.suppress(OSError), Folder(self._root, parent(self._layout.source_of(path))) as folder:
            if folder.target(name := name_of(path)):
                folder.remove(name)
                folder.link(name, self._target(path))

    def unlink(self, path: str) -> bool:
        """Returns whether there was a link."""
        with contextlib.suppress(OSError), Folder(self._root, parent(self._layout.source_of(path))) as folder:
            if self.is_link(folder, path):
                folder.remove(name_of(path))
                return True
        return False

    def take_back(self, path: str) -> None:
        """Move an output here from its place, which another notebook is about to take."""
        self.unlink(path)
        source, written = self._layout.source_of(path), self._ledger.get(path)
        if beneath.status(self._root, source):
            self.set_aside(path, path)
            return
        beneath.move(self._root, path, source)
        if written and (status := beneath.status(self._root, source)):
            self._ledger.note(source, written._replace(version=version_of(status), shared=False))

    def set_aside(self, source: str, path: str) -> str:
        """Returns its new source. That is named by content, so going back and forth keeps each version once."""
        digest = self._digest(source)
        stem, suffix = posixpath.splitext(self._layout.output_of(path))
        for length in (8, 64):
            to = f"{self._layout.out}/{EARLIER}/{stem}.{digest[:length]}{suffix}"
            if not beneath.status(self._root, to) or self._digest(to) == digest:
                beneath.move(self._root, source, to)
                self._ledger.note(source, None)
                return to
        raise FileExistsError(0, f"{to} is in the way")

    def _digest(self, source: str) -> str:
        with beneath.read(self._root, source) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def held(self, path: str) -> str:
        """Where the version is held that snapshots have only as a placeholder."""
        return f"{self._layout.out}/{_HELD}/{hashlib.sha256(path.encode(errors='replace')).hexdigest()[:32]}"

    def drop_held(self) -> None:
        with contextlib.suppress(OSError):
            if beneath.status(self._root, held := f"{self._layout.out}/{_HELD}"):
                shutil.rmtree(self._root / held)
