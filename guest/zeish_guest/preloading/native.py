"""The compiled code that preloading brought, and which of it is out of date."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from zeish_guest.preloading import inputs

# A library holds the name of each variable that it reads at any time. The usual ones read only these as they load.
_READ_AT_LOAD = re.compile(r"(G?OMP|KMP|OPENBLAS|GOTO|BLIS|MKL|NPY|NUMPY|NUMEXPR|ARROW|MIMALLOC)_\w+")
_LIBRARY = re.compile(rb"lib[\w.+-]{1,200}?\.so[\d.]*(?=\0)")
_marks: dict[str, object] = {}
_folders: dict[str, None] = {}
"""Those that have a preloaded library."""
_kernels_own: set[str] = set()


def mapped() -> set[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return {line[line.index("/") : -1] for line in maps if " r-xp " in line and "/" in line}


def read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


@functools.cache
def _names(path: str, mark: object) -> set[str]:
    return set(map(os.fsdecode, set(_LIBRARY.findall(read(path)))))


def libraries(path: str) -> dict[str, str]:
    """Those that a file names and that may be preloaded, by those names."""
    found = {}
    for name in _names(path, inputs.mark(path)):
        place = next(filter(os.path.exists, (f"{folder}/{name}" for folder in _folders)), None)
        if place and os.path.realpath(place) not in _kernels_own:
            found[name] = place
    return found


def with_libraries(files: Iterable[str]) -> set[str]:
    """These, and all that they rest on."""
    found = list(dict.fromkeys(map(os.path.realpath, files)))
    for path in found:
        found += {os.path.realpath(place) for place in libraries(path).values()}.difference(found)
    return set(found)


def is_replaced(path: str) -> bool:
    return path in _marks and inputs.mark(path) != _marks[path]


def is_preloaded(path: str) -> bool:
    return path in _marks


@dataclass(eq=False)
class Batch:
    """What one `import` brought. Nothing shows which variables compiled code has read, so its text is searched."""

    is_usual: bool
    """Of the packages that are known to work as copies."""
    _files: Collection[str] = ()
    _variables: dict[str, str] = field(default_factory=dict)
    _readers: dict[str, list[str]] = field(default_factory=dict)

    def close(self, mapped_before: set[str]) -> None:
        self._files, self._variables = mapped() - mapped_before, inputs.variables()
        _kernels_own.update(mapped_before - _marks.keys())
        _marks.update({path: inputs.mark(path) for path in self._files})
        _folders.update(
            {os.path.dirname(path): None for path in self._files if "/lib" in path[path.rfind("/") :]}
        )
        _batches.append(self)

    def misconfigured(self, now: dict[str, str]) -> dict[str, str]:
        changed = {name for name, _ in now.items() ^ self._variables.items()}
        changed = set(filter(_READ_AT_LOAD.fullmatch, changed)) if self.is_usual else changed
        if new := changed - self._readers.keys():
            holders = {path: _named_in(read(path), new) for path in self._files}
            self._readers.update({name: [path for path in holders if name in holders[path]] for name in new})
        return {path: name for name in changed for path in self._readers[name]}


def _named_in(code: bytes, names: set[str]) -> set[str]:
    """Those that aren't only the end of a longer name."""
    found = set()
    for name in names:
        at, text = 0, os.fsencode(f"{name}\0")
        while (at := code.find(text, at + 1)) > 0 and name not in found:
            if not re.fullmatch(rb"[A-Z_]", code[at - 1 : at]):
                found.add(name)
    return found


_batches: list[Batch] = []


def misconfigured() -> dict[str, str]:
    """The files that may have read a variable which has changed since, each with its name."""
    now = inputs.variables()
    return {path: name for batch in _batches for path, name in batch.misconfigured(now).items()}
