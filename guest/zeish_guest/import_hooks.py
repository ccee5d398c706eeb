"""Runs a function each time that a certain module has been executed, and at once if it already has."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

_hooks: dict[str, Callable[[Any], None]] = {}


def search_behind(finder: object, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What Python finds if this finder passes."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    specs = (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in _hooks or not (spec := search_behind(self, name, path)):
            return None
        loader: Any = spec.loader
        if hasattr(loader, "path"):  # such a loader serves one module
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                del loader.exec_module
                execute(module)
                _hooks[name](module)

            loader.exec_module = exec_module
        return spec


def after_import(name: str, hook: Callable[[Any], None]) -> None:
    if not _hooks:
        sys.meta_path.insert(0, _Finder())
    _hooks[name] = hook
    if name in sys.modules:
        hook(sys.modules[name])
