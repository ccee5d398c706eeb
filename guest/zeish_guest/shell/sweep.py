"""A fork as the guests see it: its items, each clone's share, and the results."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from zeish_guest.shell import values


@dataclass
class ForkError:
    name: str
    value: str
    traceback: str = field(default="", repr=False)


@dataclass
class ForkResult:
    index: int
    item: Any
    ok: bool
    value: Any
    error: ForkError | None
    stdout: str = field(repr=False)
    stderr: str = field(repr=False)
    results: list[dict[str, Any]] = field(repr=False)
    """Rich outputs, each a MIME bundle."""
    seconds: float
    snapshot: str | None


@dataclass
class Sweep:
    """Made before the fork's snapshot, so the clones inherit it, and an item needn't be picklable."""

    items: list[Any]
    shared: list[Any]

    def results(self, records: list[dict[str, Any]], pickles: list[bytes]) -> list[ForkResult]:
        results = []
        for index, (record, pickled) in enumerate(zip(records, pickles, strict=True)):
            error, value = record["error"] and ForkError(**record["error"]), None
            try:
                value = values.loads(pickled, self.shared) if pickled else None
            except Exception as failure:
                cure = "return plain data, or a class that this kernel has"
                error = ForkError(
                    "UnpicklingError", f"The clone's value can't be read here ({failure}): {cure}."
                )
            kept = {name: record[name] for name in ("stdout", "stderr", "results", "seconds", "snapshot")}
            results.append(ForkResult(index, self.items[index], error is None, value, error, **kept))
        return results


current = Sweep([], [])
"""The fork under way, or in a clone the one that made it."""
