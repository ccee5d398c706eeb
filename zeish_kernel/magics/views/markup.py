"""The pieces that the views share. Styles are inline, and take JupyterLab's theme colours where it has them."""

import re
from collections.abc import Mapping, Sequence
from html import escape

from zeish_kernel.base.text import printable

Bundle = dict[str, str]

GREY = "var(--jp-ui-font-color2,#777)"
MUTED = f"color:{GREY}"
MONO = "font-family:var(--jp-code-font-family,monospace)"
ACCENT = "var(--jp-brand-color1,#1976d2)"
GOOD = "var(--jp-success-color1,#388e3c)"
BAD = "var(--jp-error-color1,#d32f2f)"
RULE = "var(--jp-border-color2,#ddd)"
NO_MATH = "tex2jax_ignore mathjax_ignore"
"""The classes that keep MathJax, old and new, from reading dollar signs as formulas."""
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]+")


def one_line(text: str, longest: int) -> str:
    """A guest's text, made safe for a terminal and a table's cell."""
    text = " ".join(_CONTROL.sub(" ", text[: 8 * longest]).split())
    return text if len(text) <= longest else text[: longest - 1] + "…"


def code_line(code: str, longest: int) -> str:
    """The start of a cell, with its line breaks marked."""
    return one_line(" ↵ ".join(line for line in code[: 8 * longest].splitlines() if line.strip()), longest)


def span(text: str, style: str) -> str:
    return f'<span style="{style}">{escape(text)}</span>'


def badge(text: str, colour: str = ACCENT) -> str:
    shape = "border-radius:10px;padding:1px 8px;white-space:nowrap"
    return span(text, f"{MONO};color:{_legible(colour)};background:{tint(colour, 16)};{shape}")


def tint(colour: str, percent: int) -> str:
    return f"color-mix(in srgb,{colour} {percent}%,transparent)"


def _legible(colour: str) -> str:
    """Darker on a light theme, and lighter on a dark one."""
    return f"color-mix(in srgb,{colour} 75%,var(--jp-ui-font-color0,currentColor))"


def line(verb: str, subject: str, detail: str = "") -> Bundle:
    html = f"{escape(verb)} <b>{escape(subject)}</b> {span(detail, f'{MUTED};margin-left:6px')}"
    return {
        "text/plain": f"{verb} {subject}" + (f" ({detail})" if detail else ""),
        "text/html": f'<div class="{NO_MATH}">{html}</div>',
    }


def html_table(
    heads: Sequence[str],
    rows: Sequence[Sequence[str]],
    right: Sequence[int] = (),
    tints: Mapping[int, str] | None = None,
) -> str:
    """`rows` hold HTML. The columns in `right` are numbers, and `tints` colours rows by their index."""

    def row(cells: Sequence[str], tag: str, style: str, colour: str | None = None) -> str:
        sides = ("right;white-space:nowrap" if column in right else "left" for column in range(len(cells)))
        parts = (
            f'<{tag} style="text-align:{side};padding:5px 9px;{style}">{cell}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f'<tr style="background:{tint(colour, 10) if colour else "none"}">{"".join(parts)}</tr>'

    small = (
        "font-size:10.5px;font-weight:600;letter-spacing:.05em;text-transform:uppercase;white-space:nowrap"
    )
    head = row([escape(text) for text in heads], "th", f"{MUTED};{small};border-bottom:1px solid {RULE}")
    body = "".join(
        row(cells, "td", "max-width:60em;position:relative", (tints or {}).get(index))
        for index, cells in enumerate(rows)
    )
    style = "border-collapse:collapse;margin:4px 0;table-layout:auto;font-variant-numeric:tabular-nums"
    return f'<table class="{NO_MATH}" style="{style}">{head if heads else ""}{body}</table>'


def text_table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row)]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


def age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"
