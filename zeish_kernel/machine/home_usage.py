"""What takes a home's space."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.base import drivers
from zeish_kernel.store import scopes, usage
from zeish_kernel.store.store import Store

_FOLDERS = {"images": "images", "linux": "Linux", "cache": "downloads", "machines": usage.RUNNING}
_FOLDERS |= dict.fromkeys(drivers.declared(), "VMMs")


@dataclass
class HomeUsage:
    """All in bytes."""

    total: int
    limited: int
    """What `store_limit` counts."""
    limit: int
    kinds: dict[str, int]
    """They add up to the total."""
    notebooks: dict[str, dict[str, int]]
    """The kinds of each scope's snapshots, by its label."""


def measure(store: Store, store_limit: int | None) -> HomeUsage:
    items, labels = usage.items(store), dict(scopes.listing(store))
    kinds: Counter[str] = Counter()
    notebooks: dict[str, Counter[str]] = {}
    for item in items:
        kinds[item.kind] += item.bytes
        if item.scope in labels:
            notebooks.setdefault(labels[item.scope], Counter())[item.kind] += item.bytes
    kinds["other"] -= kinds.total()
    seen: set[int] = set()
    device = store.home.path.stat().st_dev
    # A machine's folder has links to what the others hold.
    for part in sorted(store.home.path.iterdir(), key=lambda part: part.name == "machines"):
        kinds[_FOLDERS.get(part.name, "other")] += _size(part, device, seen)
    kinds = +kinds
    return HomeUsage(
        kinds.total(),
        usage.limited_bytes(items),
        usage.limit(store, store_limit),
        dict(kinds.most_common()),
        {
            label: dict(sizes)
            for label, sizes in sorted(notebooks.items(), key=lambda entry: -entry[1].total())
        },
    )


def _size(top: Path, device: int, seen: set[int]) -> int:
    total = 0
    for folder, _, files in os.walk(top):
        for name in files:
            with contextlib.suppress(OSError):  # it has just gone, or is a dead machine's mount
                stat = os.lstat(os.path.join(folder, name))
                if stat.st_ino not in seen and (stat.st_dev == device or top.name != "machines"):
                    seen.add(stat.st_ino)
                    total += stat.st_blocks * 512
    return total
