"""Looks for keys in what an export writes."""

from __future__ import annotations

import re
from collections.abc import Mapping

from zeish_kernel.errors import RequestRefused
from zeish_kernel.settings import known_keys
from zeish_kernel.settings.secrets import LONGEST, PLACEHOLDER

_SETTING = rf"=(?!{PLACEHOLDER})(?=[\w-]*\d)[\w-]{{20,}}\0"
# A program's variables, for keys that it was given by an SDK. Each pattern has a literal start, which is found fast.
_VARIABLES = [re.compile(f"{ending}{_SETTING}".encode()) for ending in ("_KEY", "_TOKEN")]


class Search:
    def __init__(self, values: Mapping[str, str]) -> None:
        """`values` gives each one's name."""
        self._values = {value.encode(errors="replace"): name for value, name in values.items()}
        self._found: set[str] = set()
        self._last = b""

    def add(self, data: bytes) -> None:
        data = self._last + data
        self._last = data[-LONGEST:]
        self._found.update(name for value, name in self._values.items() if value in data)
        for match in (match for pattern in _VARIABLES for match in pattern.finditer(data)):
            before = data[max(0, match.start() - 40) : data.index(b"=", match.start())]
            self._found.update(name for name in known_keys.HOSTS if before.endswith(name.encode()))

    def conclude(self) -> None:
        if self._found:
            raise RequestRefused(
                f"Nothing was exported, as the snapshot holds the value of {', '.join(sorted(self._found))}",
                "give a new machine that in `secrets`, which keeps it on the host, or add --with-secrets",
            )
