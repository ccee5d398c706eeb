"""A template's COPY: lays the files of a client's tar where the step says."""

from __future__ import annotations

import contextlib
import io
import os
import posixpath
import re
import shutil
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from zeish_guest import paths


class Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[memoryview]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or next(self._pieces, self._rest)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _parts(path: str) -> list[str]:
    return [part for part in posixpath.normpath(path).split("/") if part not in ("", ".")]


@dataclass
class Copy:
    source: str
    """A path or a pattern. The tar holds what it matched, under their paths in the client's folder."""
    target: str
    """Absolute. A closing slash makes it a folder."""
    owner: tuple[int, int]
    mode: int | None = None

    def unpack(self, stream: io.RawIOBase) -> None:
        """A folder's content is merged into the target, whose existing folders keep their owners and modes."""
        copied = False
        with tarfile.open(fileobj=io.BufferedReader(stream, 1 << 20), mode="r|*") as tar:
            for member in tar:
                if path := self._place(member.name, is_folder=member.isdir()):
                    self._put(tar, member, path)
                    copied = True
        if not copied:
            raise ValueError(f"The upload holds nothing that {self.source!r} names.")

    def _place(self, name: str, *, is_folder: bool = False) -> str | None:
        plain = takewhile(lambda part: not re.search(r"(?<!\\)[*?[{]", part), _parts(self.source))
        base, parts = [re.sub(r"\\(.)", r"\1", part) for part in plain], _parts(name)
        if ".." in parts or parts[: len(base)] != base:
            return None
        if parts == base and not is_folder and (self.target.endswith("/") or os.path.isdir(self.target)):
            return os.path.join(self.target, *parts[-1:])
        return os.path.normpath(os.path.join(self.target, *parts[len(base) :]))

    def _put(self, tar: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
        if member.isdir() and os.path.isdir(path):
            return
        paths.make_folders(os.path.dirname(path), self.owner)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)  # so that nothing is written through a link
        if member.isdir():
            os.mkdir(path)
        elif member.issym():
            os.symlink(member.linkname, path)
        elif member.islnk() and (first := self._place(member.linkname)):
            os.link(first, path, follow_symlinks=False)
        elif member.isreg() and (content := tar.extractfile(member)):
            with open(path, "xb") as file:
                shutil.copyfileobj(content, file, 1 << 20)
        else:
            raise ValueError(f"{member.name!r} is no file, folder or link: leave it out.")
        os.lchown(path, *self.owner)
        if not os.path.islink(path):
            os.chmod(path, member.mode if self.mode is None else self.mode)
        os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)
