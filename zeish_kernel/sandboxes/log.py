"""One sandbox's log: what it ran, what its policy refused, and what became of it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from itertools import chain
from typing import Literal

from zeish_kernel.api.records import LogEntry
from zeish_kernel.base.text import encodable

MAX_ENTRIES = 500
MAX_REFUSALS = 200
MAX_TEXT = 1000
SHORTEST_SECRET = 4
"""A shorter value, such as `1`, would hide half of every line."""
_MAX_SECRETS = 1000
KEY = re.compile(r"e2b_[0-9a-f]{48}")
"""The shape of a tenant's key."""
TOKEN = re.compile(rf"(?:zeish_|[0-9]{{13}}\.)[0-9a-f]{{64}}|{KEY.pattern}")
"""That, or the shape of a server's tokens."""
_LOGIN = re.compile(rf"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)|(?<=[Bb]earer )[\w.~+/=-]+|{TOKEN.pattern}")


class Log:
    def __init__(self) -> None:
        self._done: deque[LogEntry] = deque(maxlen=MAX_ENTRIES)
        self._traffic: dict[str, deque[LogEntry]] = {
            kind: deque(maxlen=MAX_REFUSALS) for kind in ("refused", "secret")
        }
        """Apart, since a guest can cause any number of these."""
        self._lasting: set[str] = set()
        self._passing: dict[str, None] = {}
        """The latest values that single calls have given."""
        self._seen: dict[str, Mapping[str, float]] = {}

    @property
    def entries(self) -> list[LogEntry]:
        return sorted(chain(self._done, *self._traffic.values()), key=lambda entry: entry.timestamp)

    def hide(self, secrets: Iterable[str]) -> None:
        self._lasting.update(secret[:MAX_TEXT] for secret in secrets)

    def restore(self, entries: Iterable[LogEntry]) -> None:
        for entry in entries:
            self._traffic.get(entry.kind, self._done).append(entry)

    def clean(self, text: str) -> str:
        """The start of a text. Names are looked up in lower case, so a secret is hidden in that too."""
        secrets = [secret for secret in (*self._lasting, *self._passing) if len(secret) >= SHORTEST_SECRET]
        hidden = bytearray(MAX_TEXT)
        for secret in {*secrets, *map(str.lower, secrets)}:
            at = -1
            while (at := text.find(secret, at + 1, MAX_TEXT + len(secret) - 1)) >= 0:
                hidden[at : at + len(secret)] = b"\1" * min(len(secret), MAX_TEXT - at)
        for login in _LOGIN.finditer(text, 0, 2 * MAX_TEXT):
            hidden[login.start() : login.end()] = b"\1" * len(hidden[login.start() : login.end()])
        runs = re.finditer(rb"(\x01+)|\x00+", hidden)
        shown = "".join("[hidden]" if run[1] else text[run.start() : run.end()] for run in runs)
        return encodable(shown) + "..." * (len(text) > MAX_TEXT)

    def add(
        self, kind: Literal["code", "command", "state"], text: str, envs: Mapping[str, str] | None = None
    ) -> None:
        """`envs` are the variables that came with it, whose values are hidden from now on."""
        for value in (value[:MAX_TEXT] for value in (envs or {}).values()):
            self._passing.pop(value, None)
            self._passing[value] = None
            if len(self._passing) > _MAX_SECRETS:
                del self._passing[next(iter(self._passing))]
        self._done.append(LogEntry(datetime.now(UTC), kind, self.clean(text)))

    def add_traffic(self, kind: Literal["refused", "secret"], latest: Mapping[str, float]) -> None:
        """Each text comes with the last time that it happened."""
        self._traffic[kind] += [
            LogEntry(datetime.fromtimestamp(when, UTC), kind, self.clean(what))
            for what, when in latest.items()
            if when
            > self._seen.get(kind, {}).get(what, 0) + 2  # the packet filter's times are in whole seconds
        ]
        self._seen[kind] = dict(latest)
