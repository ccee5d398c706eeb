"""A build's log, which holds a bounded amount of what its commands print."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from zeish_kernel.base.text import printable
from zeish_kernel.sandboxes.templates.records import Build, now

_MOST_OUTPUT = 1 << 20
_LINE_COST = 100
_LONGEST = 2000
_STYLE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")


@dataclass
class Line:
    timestamp: datetime
    level: Literal["info", "warn", "error"]
    message: str
    step: str


class Log:
    def __init__(self, build: Build) -> None:
        self.lines: list[Line] = []
        self._build = build
        self._room = _MOST_OUTPUT

    def say(self, text: str, level: Literal["info", "warn", "error"] = "info") -> None:
        self.lines.append(Line(now(), level, printable(text[: 2 * _LONGEST]), self._build.step))

    def show(self, text: str) -> None:
        """A line of a program's output."""
        if self._room > 0 and (line := _plain(text)):
            self.say(line)
            self._room -= len(self.lines[-1].message) + _LINE_COST
            if self._room <= 0:
                self.say("The log is full, so further output is left out.", "warn")

    @property
    def is_full(self) -> bool:
        return self._room <= 0


class Output:
    """Cuts one command's output into the log's lines, and remembers its end."""

    def __init__(self, log: Log | None) -> None:
        self._log = log
        self._unended: dict[bool, bytes] = {}
        self._end = b""

    def add(self, data: bytes, *, is_error: bool) -> None:
        self._end = (self._end + data[-_LONGEST:])[-_LONGEST:]
        if self._log and not self._log.is_full:
            *lines, rest = (self._unended.get(is_error, b"") + data).split(b"\n")
            if len(rest) > _LONGEST:
                lines, rest = [*lines, rest], b""
            self._unended[is_error] = rest
            for line in filter(None, lines):
                self._log.show(line.decode(errors="replace"))

    def close(self) -> None:
        while self._log and self._unended:
            self._log.show(self._unended.popitem()[1].decode(errors="replace"))

    @property
    def last_words(self) -> str:
        lines = filter(None, map(_plain, self._end.decode(errors="replace").split("\n")))
        return printable(" / ".join([*lines][-3:])[-400:])


def _plain(line: str) -> str:
    """As a terminal would leave it: without its colours, and with only the last state of a progress bar."""
    return _STYLE.sub("", line.rstrip().rpartition("\r")[2][:_LONGEST]).rstrip()
