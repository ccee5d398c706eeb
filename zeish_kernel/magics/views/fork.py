"""A fork's progress bar, its labels and its closing table."""

from __future__ import annotations

import ast
import re
import warnings
from collections import Counter
from dataclasses import dataclass

from zeish_kernel.fork.clone import Outcome
from zeish_kernel.magics.views import markup
from zeish_kernel.magics.views.markup import Bundle

_MAX_ROWS = 40
_MAX_RUNNING = 16
_MAX_FIELDS, _LONGEST_RECORD = 12, 10_000
_OBJECT = re.compile(r"(?<=[ =])<[\w.]+ [^<>]*>")
_MARKS = {
    "done": ("ok", "✓", markup.GOOD),
    "failed": ("failed", "✗", markup.BAD),
    "stopped": ("stopped", "■", markup.GREY),
}


def _others(ended: Counter[str]) -> str:
    return "".join(f", {ended[ending]} {ending}" for ending in ("failed", "stopped") if ended[ending])


def progress(total: int, ended: Counter[str], running: list[tuple[int, str, str]]) -> Bundle:
    """`ended` counts clones by their ending. `running` has each one's index, item and latest line."""
    text = f"{ended['done']} of {total} clones done{_others(ended)}" + f", {len(running)} running" * bool(
        running
    )
    shares = [*((ended[ending], mark[2]) for ending, mark in _MARKS.items()), (len(running), markup.ACCENT)]
    lines = [
        (f"[{index}] {markup.one_line(item, 60)}".strip(), markup.one_line(line, 200))
        for index, item, line in running[:_MAX_RUNNING]
    ]
    fills = "".join(
        f'<span style="float:left;height:6px;width:{100 * count / max(1, total):.2f}%;background:{colour}"></span>'
        for count, colour in shares
    )
    track = f"display:inline-block;width:220px;height:6px;border-radius:3px;overflow:hidden;background:{markup.RULE}"
    html = f'<div><span style="{track};margin:0 10px 1px 0">{fills}</span>{markup.span(text, markup.MUTED)}</div>'
    rows = [
        [markup.span(name, f"{markup.MONO};{markup.MUTED}"), markup.span(line, markup.MONO)]
        for name, line in lines
    ]
    return {
        "text/plain": f"{text}\n{markup.text_table(lines)}".strip(),
        "text/html": html + (markup.html_table((), rows) if rows else ""),
    }


def label(index: int, item: str) -> Bundle:
    text = f"[{index}] {markup.one_line(item, 80)}".strip()
    style = f"{markup.MONO};{markup.MUTED}"
    return {
        "text/plain": text,
        "text/html": f'<div class="{markup.NO_MATH}">{markup.span(text, style)}</div>',
    }


def _bar(share: float) -> str:
    fill = f"display:block;height:6px;border-radius:3px;width:{100 * share:.0f}%;background:{markup.ACCENT}"
    track = f"display:inline-block;width:56px;margin:0 0 1px 8px;border-radius:3px;background:{markup.RULE}"
    return f'<span style="{track}"><span style="{fill}"></span></span>'


@dataclass
class Result:
    index: int
    item: str
    ending: str
    value: str
    """The start of its text, or of its error."""
    seconds: float
    snapshot: str
    fields: dict[str, str]
    """The parts of a value that is a dict or a record."""


def _fields(text: str) -> dict[str, str]:
    """From a value's text, which is parsed and never run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.parse(_OBJECT.sub("...", text[:_LONGEST_RECORD]), mode="eval").body
        pairs: list[tuple[object, ast.expr]] = []
        if isinstance(value, ast.Dict):
            keys = (
                key.value if isinstance(key, ast.Constant) else key and ast.unparse(key) for key in value.keys
            )
            pairs = list(zip(keys, value.values, strict=True))
        elif isinstance(value, ast.Call) and not value.args:
            pairs = [(keyword.arg, keyword.value) for keyword in value.keywords]
        return {
            markup.one_line(str(key), 40): markup.one_line(ast.unparse(part), 70)
            for key, part in pairs[:_MAX_FIELDS]
        }
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}


@dataclass
class Table:
    results: list[Result]
    summary: str
    into: str

    @classmethod
    def of(
        cls, labels: list[str], outcomes: list[Outcome], kept: list[str | None], into: str, seconds: float
    ) -> Table:
        results = []
        for index, outcome in enumerate(outcomes):
            error, item = outcome.execution.error, markup.one_line(labels[index], 60)
            text = f"{error.name}: {error.value}" if error else outcome.execution.text or ""
            value = "" if outcome.stopped else markup.one_line(text, 100 if error else 70)
            fields = _fields(text) if outcome.ending == "done" else {}
            results.append(
                Result(index, item, outcome.ending, value, outcome.seconds, kept[index] or "", fields)
            )
        ended = Counter(result.ending for result in results)
        summary = f"{ended['done']} of {len(results)} succeeded in {seconds:.1f} s{_others(ended)}."
        return cls(results, summary, markup.one_line(into, 60))


def bundle(table: Table) -> Bundle:
    """Past `_MAX_ROWS`, failures are shown before the rest."""
    results = table.results
    shown = sorted(results, key=lambda result: result.ending != "failed")[:_MAX_ROWS]
    shown.sort(key=lambda result: result.index)
    wanted = [True, any(one.item for one in results), True, True, True, any(one.snapshot for one in results)]
    columns = [n for n in range(len(wanted)) if wanted[n]]
    plain, rich = [["Clone", "Item", "", "Value", "Time", "Snapshot"]], []
    slowest = max((result.seconds for result in results), default=0) or 1
    for result in shown:
        (word, mark, colour), took = _MARKS[result.ending], f"{result.seconds:.2f} s"
        plain.append([str(result.index), result.item, word, result.value, took, result.snapshot])
        rich.append(
            [
                markup.span(str(result.index), markup.MUTED),
                markup.span(result.item, markup.MONO),
                markup.span(mark, f"color:{colour};font-weight:bold"),
                markup.span(result.value, markup.MONO)
                if result.ending == "done"
                else markup.span(result.value or word, f"color:{colour}"),
                took + _bar(result.seconds / slowest),
                result.snapshot and markup.badge(result.snapshot),
            ]
        )
    summary = (
        f"{table.summary} The results{', of which these are some,' * (len(shown) < len(results))} are in "
    )
    right = (0, columns.index(4))
    plain, rich = ([[row[n] for n in columns] for row in rows] for rows in (plain, rich))
    tints = {row: markup.BAD for row, result in enumerate(shown) if result.ending == "failed"}
    footer = markup.span(summary, markup.MUTED) + markup.span(table.into, markup.MONO)
    return {
        "text/plain": f"{markup.text_table(plain, right)}\n{summary}`{table.into}`.",
        "text/html": markup.html_table(plain[0], rich, right, tints)
        + f'<div style="font-size:12px;padding:2px 9px">{footer}.</div>',
    }
