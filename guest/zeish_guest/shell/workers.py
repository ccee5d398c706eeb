"""Gives new random numbers to a kernel's worker processes too, such as those that joblib keeps between calls.

A copy's sandboxd sends every process SIGURG, which does nothing by default. Python runs a worker's handler before any
more of its code.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from zeish_guest import local
from zeish_guest.import_hooks import after_import
from zeish_guest.shell import randomness


class _Handler:
    def __init__(self) -> None:
        self._copy = self._latest()

    @staticmethod
    def _latest() -> Any:
        try:
            with open(local.LATEST_COPY) as file:
                return json.load(file)
        except (OSError, ValueError):
            return None

    def __call__(self, number: int, frame: object) -> None:
        if (copy := self._latest()) and copy != self._copy:
            self._copy = copy
            randomness.reseed_openssl()
            randomness.reseed(copy["stream"])


class _Setting:
    """multiprocessing pickles its settings for each new Python that it starts, and this one with them."""

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        return _in_a_new_python if local.CODE in sys.path else object, ()


def _listen() -> None:
    present = signal.getsignal(signal.SIGURG)
    if present == signal.SIG_DFL or getattr(present, "__module__", "") == "zeish_guest.shell.interrupts":
        signal.signal(signal.SIGURG, _Handler())


def _in_a_new_python() -> _Setting:
    randomness.watch_seeding()
    _listen()
    return _Setting()


def reach_spawned() -> None:
    after_import(
        "multiprocessing.process", lambda module: module.current_process()._config.update(zeish=_Setting())
    )


def reach_forked() -> None:
    os.register_at_fork(after_in_child=_listen)
