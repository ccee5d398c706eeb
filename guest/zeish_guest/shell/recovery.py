"""The present's side of `%recover`: it takes a clone's pickle in pieces, and unpickles it."""

from __future__ import annotations

import importlib.util
import io
import pickle
import sys
from collections import deque
from typing import Any, NamedTuple

from zeish_guest.shell import values
from zeish_guest.shell.host import MagicError, request

pieces: deque[bytes] = deque()
"""The agent adds to it while the cell waits."""


class Recovered(NamedTuple):
    found: dict[str, Any]
    source: str
    """The host's words for it."""
    left: dict[str, str]
    """Why each of the others can't travel."""


class _Pieces(io.RawIOBase):
    """Each is freed as it is read, so the variables need little more memory than their own."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not pieces:
            return 0
        piece = memoryview(pieces.popleft())
        size = min(len(buffer), len(piece))
        buffer[:size] = piece[:size]
        if size < len(piece):
            pieces.appendleft(piece[size:])  # type: ignore[arg-type]
        return size


class _Reader(pickle.Unpickler):
    def __init__(self, shared: list[Any]) -> None:
        super().__init__(io.BufferedReader(_Pieces()))
        self._shared = shared
        self.variable = ""
        """The one that it has come to."""

    def persistent_load(self, place: Any) -> Any:
        if isinstance(place, str):
            self.variable = place
            return place
        return self._shared[place]


def lacking(modules: list[str]) -> list[str]:
    return [name for name in modules if name not in sys.modules and not importlib.util.find_spec(name)]


def recover(namespace: dict[str, Any], names: list[str] | None, source: str | None) -> Recovered:
    """All of the `names` or none. With None, every variable that can travel. They keep what they share."""
    defined = {id(item) for item in values.definitions(namespace)}
    shared = {name: item for name, item in list(namespace.items()) if id(item) in defined and name[:1] != "_"}
    wanted = {"names": names or [], "all": not names, "shared": list(shared), "python": values.PYTHON}
    failed: dict[str, str] = {}
    while True:
        try:
            answer, _ = request("recover", source=source, without=list(failed), **wanted)
            reader = _Reader([namespace, *shared.values()])
            try:
                return Recovered(reader.load(), str(answer["source"]), {**answer["left"], **failed})
            except Exception as error:
                if names or not reader.variable or reader.variable in failed:
                    raise MagicError(
                        f"The snapshot's value can't be unpickled here ({error}): `%restore` that snapshot instead."
                    ) from None
                failed[reader.variable] = f"it can't be unpickled here: {error!s:.200}"
        finally:
            pieces.clear()
