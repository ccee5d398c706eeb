"""Where a build's steps run: a confined place whose root is the image being made."""

import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar

from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images.programs import last_words
from zeish_kernel.images.tree import Tree

INPUTS = "/dev/.build"
"""Where steps find the files that `give` hands in. /dev is never part of an image."""

Serve = Callable[[socket.socket], AbstractContextManager[None]]
"""Runs the proxy on a listening socket."""


class BuildEnv(ABC):
    proxy: ClassVar[str]
    """Steps have no network but an HTTP proxy, which they find at this HOST:PORT."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.env: dict[str, str] = {}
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
