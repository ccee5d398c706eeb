"""Forms of a result for programs: a table's data, a figure's chart, and plain values as JSON.

A cell gets only those that its request names, so none of them ends up in a notebook.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

from IPython.core.formatters import BaseFormatter

from zeish_guest import wire

MAX_VALUES = 100_000
"""Past this a result has only its usual forms, since listing all of it would take longer than the cell."""


def _distinct(keys: Iterable[Any]) -> list[str]:
    """As text. One that repeats gets `.1`, `.2` and so on, as in `read_csv`."""
    names = list(map(str, keys))
    taken, last = set(names), dict.fromkeys(names, -1)
    for place, name in enumerate(names):
        last[name] += 1
        while last[name] and names[place] in taken:
            names[place] = f"{name}.{last[name]}"
            last[name] += names[place] in taken
        taken.add(names[place])
    return names


def _plain(value: Any, room: list[int]) -> Any:
    """JSON's own types. Raises for what has no such form, or once `room` is used up."""
    room[0] -= 1
    if room[0] < 0:
        raise OverflowError
    if isinstance(value, dict):
        return dict(zip(_distinct(value), (_plain(item, room) for item in value.values()), strict=True))
    if isinstance(value, (list, tuple)):
        return [_plain(item, room) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None if math.isnan(value) else str(float(value))
    if value is None or isinstance(value, (str, int)):
        return value
    if (
        _is_a(value, "numpy", "longdouble")
        or _is_a(value, "numpy", "datetime64")
        or _is_a(value, "numpy", "timedelta64")
    ):
        return str(value)  # Python has no type that holds all of it
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if getattr(value, "size", 1) > room[0]:
        raise OverflowError
    return _plain(value.tolist(), room)


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _data(value: Any) -> Any:
    if not _is_a(value, "pandas", "DataFrame") or value.size > MAX_VALUES:
        return None
    columns, index = list(value.items()), value.index
    is_count = index.dtype.kind == "i" and index.equals(sys.modules["pandas"].RangeIndex(len(index)))
    if index.names != [None] or (len(index) and not is_count):
        unnamed = ["index"] if index.nlevels == 1 else [f"level_{level}" for level in range(index.nlevels)]
        columns += [
            (unnamed[level] if name is None else name, index.get_level_values(level))
            for level, name in enumerate(index.names)
        ]
    # The index comes first, though it gives way where a column has its name.
    named = list(
        zip(_distinct(name for name, _ in columns), (_column(column) for _, column in columns), strict=True)
    )
    return dict(named[value.shape[1] :] + named[: value.shape[1]])


def _column(column: Any) -> list[Any]:
    def one(item: Any) -> Any:
        try:
            return _plain(item, [MAX_VALUES])
        except (AttributeError, RecursionError):
            return str(item)

    return [None if missing else one(item) for item, missing in zip(column, column.isna(), strict=True)]


def _chart(value: Any) -> Any:
    if not _is_a(value, "matplotlib.figure", "Figure"):
        return None
    lines = (len(line.get_xdata()) for axes in value.axes for line in axes.lines)
    dots = (len(group.get_offsets()) for axes in value.axes for group in axes.collections)
    if sum(lines) + sum(dots) > MAX_VALUES:
        return None
    chart = importlib.import_module("e2b_charts").chart_figure_to_dict(value)
    return _plain(chart, [10 * MAX_VALUES]) or None


def _json(value: Any) -> Any:
    return _plain(value, [MAX_VALUES]) if isinstance(value, (list, dict)) else None


def _formatter(shell: Any, media: str, convert: Callable[[Any], Any]) -> BaseFormatter:
    class Formatter(BaseFormatter):
        def __call__(self, value: Any) -> Any:
            if media in shell.kernel.get_parent("shell").get("metadata", {}).get(wire.FORMS, ()):
                with contextlib.suppress(Exception):  # the result still has its other forms
                    return convert(value)
            return None

    return Formatter(parent=shell.display_formatter)


def install(shell: Any) -> None:
    for media, convert in ((wire.DATA_FORM, _data), (wire.CHART_FORM, _chart), (wire.VALUE_FORM, _json)):
        shell.display_formatter.formatters[media] = _formatter(shell, media, convert)
