"""Where a build's steps run: a confined place whose root is the image being made."""

import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar

from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images.programs import last_words
from zeish_kernel.images.tree import Tree
from zeish_kernel.indexes.host import HostIndexes

INPUTS = "/dev/.build"
"""Where steps find the files that `give` hands in. /dev is never part of an image."""
_PIECE = 20_000  # characters that fit in one argument, however they are quoted
_MOST_LINES = 200_000  # a lock has a line for each hash

Serve = Callable[[socket.socket], AbstractContextManager[None]]
"""Runs the proxy on a listening socket."""


class BuildEnv(ABC):
    proxy: ClassVar[str]
    """Steps have no network but an HTTP proxy, which they find at this HOST:PORT."""
    indexes: HostIndexes

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.env: dict[str, str] = {}
        self.image_env: dict[str, str] = {}
        """The variables that the image keeps. `env` has those of the build besides."""
        self.workdir = "/"

    @abstractmethod
    def give(self, files: Mapping[str, Path]) -> None:
        """Make host files readable under `INPUTS`, by these relative names."""

    @abstractmethod
    def execute(self, argv: list[str], on_line: Callable[[bytes], None]) -> int:
        """Run a program as the image's root, with `env` and in `workdir`. Returns its exit status."""

    @abstractmethod
    def finish(self) -> Tree:
        """The root filesystem as the steps left it. No step may follow."""

    @abstractmethod
    def close(self) -> None:
        """End whatever still runs."""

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
