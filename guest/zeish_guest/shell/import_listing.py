"""Marks the listings in which Python looks for modules and packages, so that the cache knows what matters in them."""

from __future__ import annotations

import contextlib
import copy
import importlib.metadata
import os
from importlib.machinery import FileFinder
from typing import Any

from zeish_guest import local


def install() -> None:
    """Both places are private to Python. Without one, its listings count as any other."""
    fill: Any = getattr(FileFinder, "_fill_cache", None)
    folder: Any = getattr(importlib.metadata, "FastPath", None)
    children: Any = getattr(folder, "children", None)

    def marked_fill(self: Any) -> None:
        marked = copy.copy(self)
        marked.path += local.IMPORT_MARK
        fill(marked)
        self._path_cache = marked._path_cache

    def marked_children(self: Any) -> Any:
        with contextlib.suppress(OSError):
            return os.listdir(f"{self.root or '.'}{local.IMPORT_MARK}")
        return children(self)

    if fill:
        FileFinder._fill_cache = marked_fill  # type: ignore[attr-defined]
    if children:
        folder.children = marked_children
