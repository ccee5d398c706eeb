"""A scope's snapshots as a tree. A line of descent stays in its column, and only branches indent."""

import time
from collections import defaultdict
from collections.abc import Iterator
from html import escape

from zeish_kernel.sizes import format_size
from zeish_kernel.store.names import SHORT_ID, Entry
from zeish_kernel.views import markup
from zeish_kernel.views.markup import Bundle

_HEADS = ("Snapshot", "After cell", "Age", "Size", "Id")
_NUMBERS = (2, 3)
_EMPTY = "No snapshots yet: take one with %snapshot NAME."


def _walk(entries: list[Entry]) -> Iterator[tuple[str, Entry]]:
    """Each entry after its lines. Of several children, the one with the newest descendant is the trunk."""
    children: dict[str | None, list[Entry]] = defaultdict(list)
    newest = {entry.node.id: entry.node.created for entry in entries}
    for entry in reversed(entries):
        children[entry.parent].append(entry)
        if entry.parent:
            newest[entry.parent] = max(newest[entry.parent], newest[entry.node.id])
    stack = [("", "", root) for root in children[None]]
    while stack:
        lead, rail, entry = stack.pop()
        yield lead, entry
        below = sorted(children[entry.node.id], key=lambda child: newest[child.node.id], reverse=True)
        stack += [(rail, rail, child) for child in below[:1]]
        stack += [(f"{rail}├─", f"{rail}│ ", child) for child in below[1:]]


def _facts(entry: Entry) -> tuple[str, str, str, str]:
    moment = entry.node.manifest.moment
    cell = f"[{moment.count}] {markup.one_line(moment.code, 48)}" if moment.count else ""
    cell = "disk only" if moment.taken == "disk" else cell
    return (
        cell,
        markup.age(time.time() - entry.node.created),
        format_size(entry.bytes),
        entry.node.id[:SHORT_ID],
    )


def _here(entry: Entry, here: str | None, exact: bool) -> str:
    return "" if entry.node.id != here else "← you are here" if exact else "← you went on from here"


def text(entries: list[Entry], here: str | None = None, *, exact: bool = True) -> str:
    rows: list[tuple[str, ...]] = [_HEADS]
    for lead, entry in _walk(entries):
        message = markup.one_line(entry.node.manifest.moment.message, 60)
        words = [
            ", ".join(entry.names) or "auto" * entry.automatic,
            message and f'"{message}"',
            _here(entry, here, exact),
        ]
        rows.append(
            (f"{lead}{'○' if entry.automatic else '●'} {' '.join(filter(None, words))}", *_facts(entry))
        )
    return markup.text_table(rows, _NUMBERS) if entries else _EMPTY


def bundle(entries: list[Entry], here: str | None, *, exact: bool) -> Bundle:
    rows = []
    for lead, entry in _walk(entries):
        lines = markup.span(lead, f"{markup.MONO};{markup.MUTED};white-space:pre")
        dot = (
            markup.span("○", markup.MUTED) if entry.automatic else markup.span("●", f"color:{markup.ACCENT}")
        )
        labels = " ".join(map(markup.badge, entry.names)) or markup.span(
            "auto" * entry.automatic, markup.MUTED
        )
        message = escape(markup.one_line(entry.node.manifest.moment.message, 120))
        marker = markup.span(_here(entry, here, exact), f"color:{markup.GOOD};font-weight:bold")
        cell, age, size, short = _facts(entry)
        first = f'{lines}<span style="{markup.MONO}">{dot}</span> {labels} {message} {marker}'
        rows.append(
            [
                first,
                markup.span(cell, markup.MONO),
                age,
                size,
                markup.span(short, f"{markup.MONO};{markup.MUTED}"),
            ]
        )
    html = markup.html_table(_HEADS, rows, _NUMBERS) if entries else escape(_EMPTY)
    return {"text/plain": text(entries, here, exact=exact), "text/html": html}
