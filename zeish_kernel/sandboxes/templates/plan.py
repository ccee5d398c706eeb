"""What a client asks a build to do. All of it is checked before any machine starts."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from hashlib import sha256

from zeish_kernel.api import command_length
from zeish_kernel.api.exceptions import InvalidArgumentException

MOST_STEPS = 1000
DIGEST = "[0-9a-f]{64}"
_ARGUMENTS = {"RUN": (1, 2), "COPY": (2, 4), "WORKDIR": (1, 1), "USER": (1, 1), "ENV": (2, 2000)}
_ACCOUNT = re.compile(r"\w[\w.-]{0,31}(:\w[\w.-]{0,31})?", re.ASCII)


@dataclass(frozen=True)
class Step:
    kind: str
    args: list[str]
    """RUN: the command and its user. COPY: the source, the target, the owner and the mode. ENV: names and values."""
    files: str = ""
    """For COPY, the client's digest of its upload."""
    force: bool = False
    """Neither it nor any after it comes from the cache."""

    def __post_init__(self) -> None:
        if self.kind not in _ARGUMENTS:
            raise InvalidArgumentException(
                f"A template can't have the step {self.kind[:40]!r}", f"use {', '.join(_ARGUMENTS)}"
            )
        if need := self._need():
            raise InvalidArgumentException(f"The step `{self}` can't be used", f"give it {need}")
        command_length.check("".join(self.args))

    def _need(self) -> str:
        (fewest, most), args = _ARGUMENTS[self.kind], self.args
        if not fewest <= len(args) <= most or not args[0]:
            return f"from {fewest} to {most} arguments, of which the first isn't empty"
        if any("\0" in arg for arg in args):
            return "text with no NUL"
        if self.kind == "ENV" and (len(args) % 2 or not all(re.fullmatch(r"[^=\s]+", n) for n in args[::2])):
            return "pairs of a name, with no space or `=`, and a value"
        if self.kind == "USER" and not _ACCOUNT.fullmatch(args[0]):
            return "a name or a number, and perhaps `:GROUP`"
        if self.kind == "COPY" and not re.fullmatch(DIGEST, self.files):
            return "the SHA-256 under which its files were uploaded"
        if self.kind == "COPY" and not re.fullmatch("0?[0-7]{0,4}", self.argument(3)):
            return "a mode in octal, such as 0755"
        return ""

    @property
    def is_cached(self) -> bool:
        """The others take less time than a snapshot."""
        return self.kind in ("RUN", "COPY")

    def argument(self, place: int) -> str:
        return self.args[place] if place < len(self.args) else ""

    def __str__(self) -> str:
        """Without the values of variables, which may be secret."""
        shown = self.args[::2] if self.kind == "ENV" else self.args[: 2 if self.kind == "COPY" else 1]
        text = " ".join([self.kind, *shown])
        return text if len(text) <= 200 else f"{text[:200]}..."


@dataclass(frozen=True)
class Reference:
    """An image in a registry."""

    text: str
    login: tuple[str, str] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Named:
    """One of the tenant's templates or snapshots, or else one of the server's images."""

    text: str
    is_image: bool = False
    """A template of that name doesn't count."""


@dataclass(frozen=True)
class Plan:
    base: Named | Reference
    steps: list[Step]
    start: str = ""
    ready: str = ""
    force: bool = False

    def __post_init__(self) -> None:
        for command in (self.start, self.ready):
            command_length.check(command)

    def keys(self, base: object) -> list[str]:
        """What the cache calls the base, and the state after each step."""
        keys = [digest(repr(base))]
        for step in self.steps:
            keys.append(digest(keys[-1], step.kind, step.args, step.files))
        return keys

    @property
    def reusable(self) -> int:
        """How many of those states may come from the cache."""
        forced = [self.force, *(step.force for step in self.steps), True]
        return forced.index(True)


def digest(*parts: object) -> str:
    return sha256(json.dumps(parts).encode()).hexdigest()
