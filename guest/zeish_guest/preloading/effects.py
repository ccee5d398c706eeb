"""What an import does to the rest of Python, put off until its module is handed over."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

KEEP_THE_FOLDER = {"multiprocessing.process": "ORIGINAL_DIR", "rich": "_IMPORT_CWD"}
"""These ask for the working folder only to keep its path there. It is set for them, so that they can wait."""
_unnamed = logging.getLogger(__name__)
"""Only a configuration that disables every existing logger reaches this one."""
_order = itertools.count()


@dataclass
class Effects:
    filters: list[tuple[int, Any]] = field(default_factory=list)
    loggers: list[str] = field(default_factory=list)


class Watch:
    """Gives what has happened since it was last asked to the import that was running."""

    def __init__(self) -> None:
        self._filters, self._loggers = list(warnings.filters), len(logging.root.manager.loggerDict)

    def credit(self, effects: Effects | None) -> None:
        loggers = logging.root.manager.loggerDict
        if effects and warnings.filters != self._filters:
            effects.filters += [
                (next(_order), each) for each in warnings.filters[::-1] if each not in self._filters
            ]
        if effects and len(loggers) > self._loggers:
            effects.loggers += list(loggers)[self._loggers :]
        self._filters, self._loggers = list(warnings.filters), len(loggers)


def take_back(effects: Effects) -> None:
    filters: Any = warnings.filters
    effects.filters = [(number, each) for number, each in effects.filters if each in filters]
    for _, each in effects.filters:
        with contextlib.suppress(ValueError):
            filters.remove(each)


def apply(all_effects: Iterable[Effects]) -> None:
    def filters() -> Iterator[tuple[int, Any]]:
        for effects in all_effects:
            for name in effects.loggers if _unnamed.disabled else ():
                logging.getLogger(name).disabled = False
            yield from effects.filters

    for _, (action, message, category, module, line) in sorted(filters(), key=lambda pair: pair[0]):
        message, module = (getattr(pattern, "pattern", pattern or "") for pattern in (message, module))
        warnings.filterwarnings(action, message, category, module, line)


def as_in_a_new_python(names: Container[str]) -> None:
    """Set what those among these modules take from their process as they are imported."""
    for name, attribute in KEEP_THE_FOLDER.items():
        if name in names and hasattr(module := sys.modules.get(name), attribute):
            with contextlib.suppress(OSError):
                setattr(module, attribute, os.readlink("/proc/self/cwd"))
    if "multiprocessing.process" in names and (process := sys.modules.get("multiprocessing.process")):
        process.current_process().authkey = os.urandom(32)
