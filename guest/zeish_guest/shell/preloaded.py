"""The modules that were imported before any cell: keeping them cheap, and saying when a cell has replaced one."""

from __future__ import annotations

import gc
import os
import re
import sys
from typing import Any

_INSTALLS = re.compile(r"\b(pip|uv|conda|mamba|apt|apt-get)\b")
_marks: dict[str, tuple[str, object]] = {}


def freeze() -> None:
    """Keep the collector off all that is loaded by now, since its marks would un-share those pages in every clone.

    Nor is it freed at the exit, which would take most of a restart. Registries are, as they may hold a cell's objects.
    """
    modules = [module for name, module in list(sys.modules.items()) if name != "__main__"]
    # `vars` would load a lazy module.
    values = (
        value for part in gc.get_referents(*modules) if type(part) is dict for value in list(part.values())
    )
    held = [value for value in values if type(value) not in (dict, list, set)]
    held.append(held)  # a frozen cycle lasts
    gc.collect()
    gc.freeze()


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
