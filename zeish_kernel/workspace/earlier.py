"""Keeps the versions that a cell or an undo has displaced, in the output folder's `_earlier/`."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
from hashlib import sha256

from zeish_guest.workspace import sqlite
from zeish_guest.workspace.tree import ancestors, name_of, parent
from zeish_kernel.workspace import beneath
from zeish_kernel.workspace.entries import Entry
from zeish_kernel.workspace.layout import EARLIER, OUT
from zeish_kernel.workspace.project import Project

DAYS = 7


def _mark(path: str, version: str) -> str:
    """A guest names the versions that an undo goes back to, so each is good only for its own path."""
    return sha256(f"{path}/{version}".encode(errors="surrogatepass")).hexdigest()


def keep(project: Project, path: str, entry: Entry, *, stays: bool) -> None:
    """Unless it `stays` where it is too, this moves it."""
    root, mark = project.layout.root, _mark(path, entry.version)
    folder, name = posixpath.split(f"{project.layout.out}/{EARLIER}/{project.layout.output_of(path)}")
    stem, suffix = posixpath.splitext(name)
    to = f"{folder}/{stem[:60]}.{mark[:12]}{suffix[:20]}"
    if entry.is_file and (stays or sqlite.journals_of(str(root / entry.source))):
        beneath.Folder(root, parent(to), create=True).close()
        with sqlite.whole(str(root / entry.source), str(root / parent(to))) as whole:
            shutil.copyfile(whole, root / to)
        shutil.copymode(root / entry.source, root / to)
    else:
        beneath.move(root, entry.source, to)
    project.ledger.keep(mark, entry._replace(source=to, stamp=""))


def find(project: Project, path: str, version: str) -> Entry | None:
    kept = project.ledger.kept(_mark(path, version))
    return next((entry for entry in kept if os.path.lexists(project.layout.root / entry.source)), None)


def remove(project: Project, source: str) -> None:
    """Delete a file of an output folder, and the folders there that it leaves empty."""
    with (
        contextlib.suppress(FileNotFoundError),
        beneath.Folder(project.layout.root, parent(source)) as folder,
    ):
        folder.remove(name_of(source))
    with contextlib.suppress(OSError):
        for above in ancestors(source):
            if name_of(above) == OUT:
                break
            os.rmdir(project.layout.root / above)


def expire(project: Project) -> None:
    for source in project.ledger.expire(DAYS * 86400, project.settings.workspace_quota):
        with contextlib.suppress(OSError):
            remove(project, source)
