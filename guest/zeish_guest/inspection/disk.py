"""Lists the files that differ from the machine's image, and its packages."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import site
import stat
import zlib
from collections import deque
from collections.abc import Iterator
from importlib import metadata
from typing import Any

MOST = 50_000
_UPPER = "/run/zeish/disk/upper"
_NOISE = re.compile(
    r".*/(__pycache__|\.cache|\.ipython)|/tmp/ipykernel_\d+|/var/(lib/(zeish|apt|dpkg)|cache)"
)
_LIBRARIES = re.compile(r"/usr/|.*/(site|dist)-packages/")
_SMALL, _MOST_READ = 1 << 20, 64 << 20


def _walk() -> Iterator[tuple[str, os.stat_result]]:
    """Libraries come last, so that a limit cuts them and not the user's own files."""
    own, libraries = deque([""]), deque[str]()
    while own or libraries:
        folder = (own or libraries).popleft()
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(_UPPER + folder)):
                with contextlib.suppress(OSError):
                    if _NOISE.fullmatch(path := f"{folder}/{name}"):
                        continue
                    if stat.S_ISDIR((status := os.lstat(_UPPER + path)).st_mode):
                        (libraries if _LIBRARIES.match(f"{path}/") else own).append(path)
                    else:
                        yield path, status


def _is_from_image(path: str) -> bool:
    """overlayfs marks a file that it has copied up. Only root can see that."""
    with contextlib.suppress(OSError):
        return "trusted.overlay.origin" in os.listxattr(_UPPER + path, follow_symlinks=False)
    return False


def _checksum(path: str, status: os.stat_result) -> int | None:
    with contextlib.suppress(OSError):
        if stat.S_ISLNK(status.st_mode):
            return zlib.crc32(os.fsencode(os.readlink(_UPPER + path)))
        # One with no blocks may be a placeholder, whose content is still on the host.
        if stat.S_ISREG(status.st_mode) and status.st_blocks:
            with open(_UPPER + path, "rb") as file:
                return zlib.crc32(file.read(_SMALL))
    return None


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")[-4096:]


def _record() -> dict[str, dict[str, Any]]:
    """The workspace's tables. This runs in every release's machines, so it can't use the guest's own reader."""
    tables: dict[str, dict[str, Any]] = {"facts": {}, "base": {}, "gates": {}, "arrived": {}}
    for journal in sorted(glob.glob("/var/lib/zeish/workspace/journal-?"))[-1:]:
        with open(journal, "rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):
                    for table, rows in json.loads(line).items():
                        tables.get("base" if table == "marks" else table, {}).update(rows)
    return {table: {key: value for key, value in rows.items() if value} for table, rows in tables.items()}


def _files(record: dict[str, dict[str, Any]]) -> tuple[dict[str, Any], bool]:
    files: dict[str, Any] = {}
    root, born, read = record["facts"].get("root", ""), record["facts"].get("born", 0), 0
    for path, status in _walk():
        if len(files) == MOST:
            return files, False
        entry: dict[str, Any] = {"size": status.st_size, "mtime": status.st_mtime_ns, "mode": status.st_mode}
        entry["removed"] = stat.S_ISCHR(status.st_mode) and status.st_rdev == 0
        entry["from_image"] = _is_from_image(path)
        entry["from_host"] = path.removeprefix(f"{root}/") in record["base"] and status.st_mtime_ns < born
        entry["arrived"] = record["arrived"].get(path.removeprefix(f"{root}/"), "")
        if status.st_size <= _SMALL and read < _MOST_READ and not _LIBRARIES.match(path):
            entry["checksum"] = _checksum(path, status)
            read += max(status.st_size, 1 << 15)
        files[_text(path)] = entry
    return files, True


def _packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for folder in (site.getusersitepackages(), *site.getsitepackages()):
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):  # their names are enough, and far quicker than their metadata
                if match := re.fullmatch(r"(.+)-([^-]+)\.dist-info", name):
                    found.setdefault(match[1].lower().replace("_", "-"), match[2])
                elif name.endswith(".egg-info"):
                    found.setdefault(
                        name.split("-")[0], metadata.Distribution.at(f"{folder}/{name}").version or ""
                    )
    with contextlib.suppress(OSError), open("/var/lib/dpkg/status", errors="replace") as status:
        installed = r"^Package: (.+)\n(?:.+\n)*?Status: .* installed\n(?:.+\n)*?Version: (.+)"
        found |= {f"{name} (apt)": version for name, version in re.findall(installed, status.read(), re.M)}
    return {_text(name)[:200]: _text(version)[:200] for name, version in found.items()}


def answer(shell: Any, args: dict[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
    record = _record()
    files, complete = _files(record)
    root = record["facts"].get("root")
    awaited = [_text(f"{root}/{gate}/") for gate in record["gates"]] if root else ["/"]
    taken = [_text(f"{root}/{path}") for path, arrived in record["arrived"].items() if arrived == "-"][-MOST:]
    return {
        "files": files,
        "complete": complete,
        "awaited": awaited,
        "taken": taken,
        "packages": _packages(),
    }, []
