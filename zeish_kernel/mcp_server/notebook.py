"""A notebook's file, as text for a model."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import nbformat

from zeish_kernel.base.text import encodable, read_text
from zeish_kernel.errors import RequestRefused
from zeish_kernel.mcp_server import content

_LARGEST = 256 << 20
_OUTPUT_SHOWN = 1000


def _output(output: Any) -> str:
    if output.output_type == "error":
        return f"{output.ename}: {output.evalue}"
    return str(output.get("text") or output.get("data", {}).get("text/plain", ""))


def _cell(number: int, cell: Any) -> str:
    count = f", ran as [{cell.execution_count}]" if cell.get("execution_count") else ""
    shown = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(_output(one).rstrip() for one in cell.get("outputs", ())))
    shown = shown if len(shown) <= _OUTPUT_SHOWN else f"{shown[:_OUTPUT_SHOWN]} [...]"
    text = f"--- cell {number} ({cell.cell_type}{count})\n{cell.source}" + f"\n[output]\n{shown}" * bool(
        shown
    )
    return content.cut(encodable(text))


def page(path: Path, first: int) -> str:
    """Whole cells from that one on, counted from 1."""
    try:
        cells = nbformat.reads(read_text(path, _LARGEST), 4).cells
        parts, size = list[str](), 0
        for number, cell in enumerate(cells[first - 1 :], first):
            size += len(text := _cell(number, cell))
            if parts and size > content.MAX_TEXT:
                return "\n".join([*parts, f"[There is more: read on with first={number}.]"])
            parts.append(text)
    except (
        OSError,
        ValueError,
        AttributeError,
        TypeError,
        RecursionError,
        nbformat.ValidationError,
    ) as error:
        raise RequestRefused(
            f"{path.name} can't be read ({error!s:.200})", "ask the user to save it"
        ) from None
    return "\n".join(parts) or f"[It has {len(cells)} cells.]"
