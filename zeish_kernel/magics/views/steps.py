"""Words for steps, and what `%undo` shows."""

from collections.abc import Sequence
from html import escape

from zeish_kernel.kernel.steps import Step
from zeish_kernel.magics.views import markup
from zeish_kernel.magics.views.markup import Bundle

_MOST_LISTED = 5
START = "the kernel's start"


def state(step: Step | None) -> str:
    """The state that a step led to, as in "go back to ..."."""
    if step and step.is_start:
        return START if step.kind == "start" else "the start of a new Python"
    return f"after cell [{step.count}]" if step and step.count else "an earlier state"


def label(step: Step) -> str:
    if step.kind == "restart":
        return "the restart of Python"
    number = f"[{step.count}] " if step.count else ""
    return number + markup.code_line(step.code, 80) or START


def numbers(steps: Sequence[Step]) -> str:
    first, last = f"[{steps[0].count}]", f"[{steps[-1].count}]"
    return first if len(steps) == 1 else f"{first} and {last}" if len(steps) == 2 else f"{first} to {last}"


def undone_in_short(target: Step | None, steps: list[Step] | None) -> str:
    if steps is None:
        return f"Went back to {state(target)}. Undid a restore"
    more = f"{len(steps)} steps, from " * (len(steps) > 1)
    return f"Went back to {state(target)}." + (f" Undid {more}{label(steps[-1])}" if steps else "")


def undone(target: Step | None, steps: list[Step] | None, detail: str, note: str) -> Bundle:
    """With None for `steps`, a restore was undone."""
    lines = ["a restore"] if steps is None else [label(step) for step in steps[:_MOST_LISTED]]
    if steps and len(steps) > _MOST_LISTED:
        lines.append(f"{len(steps) - _MOST_LISTED} earlier steps")
    head = markup.line("Went back", f"to {state(target)}", detail)
    rows = [f"{markup.span('Undid', markup.MUTED)} {markup.span(line, markup.MONO)}" for line in lines]
    html = "".join(f'<div class="{markup.NO_MATH}">{row}</div>' for row in [*rows, escape(note)] if row)
    plain = "\n".join(filter(None, [head["text/plain"], *(f"Undid {line}" for line in lines), note]))
    return {"text/plain": plain, "text/html": head["text/html"] + html}
