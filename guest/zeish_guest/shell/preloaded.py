"""Says when a cell has replaced a package that the template had imported, as its user may never have."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

_INSTALLS = re.compile(r"\b(pip|uv|conda|mamba|apt|apt-get)\b")
_marks: dict[str, tuple[str, object]] = {}


def _mark(file: str) -> object:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None


def note(modules: list[str]) -> None:
    for package in {module.partition(".")[0] for module in modules} - {"matplotlib_inline"}:
        if file := getattr(sys.modules.get(package), "__file__", None):
            _marks[package] = file, _mark(file)


def install(shell: Any) -> None:
    def check(result: Any) -> None:
        if result and result.info and _INSTALLS.search(result.info.raw_cell or ""):
            for package in [package for package, (file, mark) in _marks.items() if _mark(file) != mark]:
                del _marks[package]
                print(
                    f"This Python has preloaded the earlier {package}: restart the kernel to use the new one.",
                    file=sys.stderr,
                )

    shell.events.register("post_run_cell", check)
