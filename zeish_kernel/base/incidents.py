"""Keeps the evidence of faults whose cause isn't known, so that they can be counted and reported."""

import contextlib
import time
from collections import Counter
from pathlib import Path
from typing import Literal

from zeish_kernel.base.home import Home
from zeish_kernel.errors import HostError

_KEPT = 100
"""Of each kind. A guest can panic as often as it likes."""


def folder(home: Home) -> Path:
    return home.path / "incidents"


def record(home: Home, kind: Literal["wake retry", "guest panic"], evidence: str) -> None:
    suffix = kind.replace(" ", "-")
    with contextlib.suppress(OSError, HostError):
        (home.folder("incidents") / f"{time.time():.6f}_{suffix}.txt").write_text(evidence, "utf-8")
        for old in sorted(folder(home).glob(f"*_{suffix}.txt"))[:-_KEPT]:
            old.unlink()


def counts(home: Home) -> Counter[str]:
    return Counter(path.stem.partition("_")[2].replace("-", " ") for path in folder(home).glob("*_*.txt"))
