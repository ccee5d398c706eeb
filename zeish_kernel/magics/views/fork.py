"""A fork's progress bar, its labels and its closing table."""

from zeish_kernel.fork.clone import Outcome
from zeish_kernel.magics.views import markup
from zeish_kernel.magics.views.markup import Bundle

_MAX_ROWS = 40


def progress(total: int, running: int, done: int, failed: int) -> Bundle:
    parts = [
        f"{done} of {total} clones done",
        running and f"{running} running",
        failed and f"{failed} failed",
    ]
    text = ", ".join(str(part) for part in parts if part)
    shares = (done - failed, markup.GOOD), (failed, markup.BAD), (running, markup.ACCENT)
    fills = "".join(
        f'<span style="float:left;height:6px;width:{100 * count / max(1, total):.2f}%;background:{colour}"></span>'
        for count, colour in shares
    )
    track = f"display:inline-block;width:220px;height:6px;border-radius:3px;overflow:hidden;background:{markup.RULE}"
    html = f'<div><span style="{track};margin:0 10px 1px 0">{fills}</span>{markup.span(text, markup.MUTED)}</div>'
    return {"text/plain": text, "text/html": html}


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


def table(
    labels: list[str], outcomes: list[Outcome], kept: list[str | None], into: str, seconds: float
) -> Bundle:
    """Past `_MAX_ROWS`, failures are shown before successes."""
    failed = [index for index, outcome in enumerate(outcomes) if outcome.execution.error]
    shown = sorted(list(dict.fromkeys([*failed, *range(len(outcomes))]))[:_MAX_ROWS])
    columns = [n for n, wanted in enumerate([True, any(labels), True, True, True, any(kept)]) if wanted]
    heads = ["Clone", "Item", "", "Value", "Time", "Snapshot"]
    plain, rich = [heads], []
    slowest = max((outcome.seconds for outcome in outcomes), default=0) or 1
    for index in shown:
        execution, took = outcomes[index].execution, f"{outcomes[index].seconds:.2f} s"
        error, item, name = execution.error, markup.one_line(labels[index], 60), kept[index] or ""
        value = markup.one_line(
            f"{error.name}: {error.value}" if error else execution.text or "", 100 if error else 70
        )
        plain.append([str(index), item, "failed" if error else "ok", value, took, name])
        mark = markup.span(
            "✗" if error else "✓", f"color:{markup.BAD if error else markup.GOOD};font-weight:bold"
        )
        cells = (
            markup.span(item, markup.MONO),
            mark,
            markup.span(value, f"color:{markup.BAD}" if error else markup.MONO),
        )
        timing = took + _bar(outcomes[index].seconds / slowest)
        rich.append([markup.span(str(index), markup.MUTED), *cells, timing, name and markup.badge(name)])
    summary = f"{len(outcomes) - len(failed)} of {len(outcomes)} succeeded in {seconds:.1f} s."
    summary += f" The results{', of which these are some,' * (len(shown) < len(outcomes))} are in "
    into = markup.one_line(into, 60)
    right = (0, columns.index(4))
    plain, rich = ([[row[n] for n in columns] for row in rows] for rows in (plain, rich))
    tints = {row: markup.BAD for row, index in enumerate(shown) if outcomes[index].execution.error}
    footer = markup.span(summary, markup.MUTED) + markup.span(into, markup.MONO)
    return {
        "text/plain": f"{markup.text_table(plain, right)}\n{summary}`{into}`.",
        "text/html": markup.html_table(plain[0], rich, right, tints)
        + f'<div style="font-size:12px;padding:2px 9px">{footer}.</div>',
    }
