"""What an import can depend on, and how each such thing stands now."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat
import sys
from collections.abc import Callable

from zeish_guest import local

Input = tuple[str, str]
"""A kind, and a name."""

# The host sets these in every kernel. They are for connections and clocks, which a module sets up at their first use.
_OF_THE_SESSION = re.compile(r"TZ|JPY_\w+|PYDEVD_\w+|SSL_CERT_FILE|\w+_CA_BUNDLE|(?i:\w+_proxy)")


set_by_imports: dict[str, str] = {}
"""The variables that preloaded modules have added. Those are no change."""


def variable(name: str) -> str | None:
    return None if (text := os.environ.get(name)) == set_by_imports.get(name) else text


def variables() -> dict[str, str]:
    own = (pair for pair in os.environ.items() if pair not in set_by_imports.items())
    return {name: text for name, text in own if not _OF_THE_SESSION.fullmatch(name)}


@functools.cache
def _words(path: str) -> set[str]:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return {*re.findall(r"""["']([A-Za-z\d]+)""", file.read()), *path.upper().split("/")}
    return set()


def _variables_of(path: str) -> object:
    """Code that goes through them all picks its own by a start that is in its text, or is its package's name."""
    return {name: text for name, text in variables().items() if name.partition("_")[0] in _words(path)}


def mark(path: str) -> object:
    """Something that changes with a file's content. A folder's stays the same."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return stat.S_ISDIR(status.st_mode) or (status.st_size, status.st_mtime_ns)


def is_the_images(path: str) -> bool:
    """Whether nothing at or under this path has been written since the image was built. One look tells that."""
    return os.path.isdir(local.WRITTEN) and not os.path.lexists(local.WRITTEN + os.path.realpath(path))


def _listing(folder: str) -> set[str] | None:
    try:
        return set(os.listdir(folder)) - {"__pycache__"}
    except OSError:
        return None


def _installed() -> list[tuple[str, str]]:
    return [
        (folder, entry)
        for folder in sys.path
        for entry in _listing(f"{folder or '.'}{local.IMPORT_MARK}") or ()
        if entry.endswith("-info")
    ]


def _distributions(name: str) -> object:
    """The records of an installed package, or with no name of all."""
    start = re.sub(r"[-_.]+", "_", name).lower()
    return {entry for _, entry in _installed() if entry.lower().replace(".", "_").startswith(start)}


@functools.cache
def _entry_points(folder: str, entry: str) -> str:
    with (
        contextlib.suppress(OSError),
        open(os.path.join(folder, entry, "entry_points.txt"), errors="replace") as file,
    ):
        return file.read()
    return ""


def _plugins(group: str) -> object:
    return {entry for folder, entry in _installed() if f"[{group}]" in _entry_points(folder, entry)}


def _working_folder(_: str) -> object:
    return os.readlink("/proc/self/cwd")


READERS: dict[str, Callable[[str], object]] = {
    "variable": variable,
    "variables of": _variables_of,
    "file": mark,
    "folder": _listing,
    "installation of": _distributions,
    "plugins of": _plugins,
    "working folder": _working_folder,
}
"""Each gives the present value of an input of its kind. `waiting` adds the kind `module`."""
