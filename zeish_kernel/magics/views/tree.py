"""A scope's snapshots as a tree. A line of descent stays in its column, and only branches indent."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from html import escape

from zeish_kernel.base.sizes import format_size
from zeish_kernel.magics.views import markup
from zeish_kernel.magics.views.markup import Bundle
from zeish_kernel.store.names import SHORT_ID, Entry

_HEADS = ("Snapshot", "After cell", "Age", "Size", "Id")
_NUMBERS = (2, 3)
_MARGIN, _LANE = 14, 18
_CLIPPED = (
    "display:block;max-width:clamp(11em,13vw,32em);white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
)
_RAIL = "var(--jp-border-color0,#aaa)"
_EMPTY = "No snapshots yet: take one with %snapshot NAME."


def _walk(entries: list[Entry], here: str | None) -> Iterator[tuple[str, Entry]]:
    """Each entry after its lines. The trunk leads to `here`, and elsewhere to the newest descendant."""
    children: dict[str | None, list[Entry]] = defaultdict(list)
    newest = {entry.node.id: math.inf if entry.node.id == here else entry.node.created for entry in entries}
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
    cell = f"[{moment.count}] {markup.code_line(moment.code, 48)}" if moment.count else "none yet"
    cell = "disk only" if moment.taken == "disk" else cell
    return (
        cell,
        markup.age(time.time() - entry.node.created),
        format_size(entry.bytes),
        entry.node.id[:SHORT_ID],
    )


def _kind(entry: Entry) -> str:
    return "auto" if entry.automatic else "held"


def _here(entry: Entry, here: str | None, exact: bool) -> str:
    return "" if entry.node.id != here else "← you are here" if exact else "← you went on from here"


def text(entries: list[Entry], here: str | None = None, *, exact: bool = True) -> str:
    rows: list[tuple[str, ...]] = [_HEADS]
    for lead, entry in _walk(entries, here):
        message = markup.one_line(entry.node.manifest.moment.message, 60)
        words = [
            ", ".join(entry.names) or _kind(entry),
            message and f'"{message}"',
            _here(entry, here, exact),
        ]
        rows.append(
            (f"{lead}{'○' if entry.automatic else '●'} {' '.join(filter(None, words))}", *_facts(entry))
        )
    return markup.text_table(rows, _NUMBERS) if entries else _EMPTY


def _piece(left: int, style: str) -> str:
    return f'<span style="position:absolute;box-sizing:border-box;left:{left}px;{style}"></span>'


def _graph(lead: str, entry: Entry, *, has_children: bool, is_here: bool) -> str:
    """One row's share of the drawing. Its pieces span the cell's height, so they join those of the next row."""
    depth, line = len(lead) // 2, f"2px solid {_RAIL}"
    x = _MARGIN + depth * _LANE
    pieces = [_piece(_MARGIN + n * _LANE - 1, f"top:0;bottom:0;border-left:{line}") for n in range(depth)]
    if lead.endswith("─"):
        bend = f"border-left:{line};border-bottom:{line};border-bottom-left-radius:10px"
        pieces.append(_piece(x - _LANE - 1, f"top:0;height:calc(50% + 1px);width:{_LANE}px;{bend}"))
    elif entry.parent:
        pieces.append(_piece(x - 1, f"top:0;height:50%;border-left:{line}"))
    if has_children:
        pieces.append(_piece(x - 1, f"top:50%;bottom:0;border-left:{line}"))
    colour = markup.GOOD if is_here else _RAIL if entry.automatic else markup.ACCENT
    fill = "var(--jp-layout-color0,white)" if entry.automatic else colour
    halo = f";box-shadow:0 0 0 3px {markup.tint(colour, 30)}" * is_here
    dot = f"top:calc(50% - 5px);width:10px;height:10px;border-radius:50%;border:2px solid {colour}"
    pieces.append(_piece(x - 5, f"{dot};background:{fill}{halo}"))
    return "".join(pieces)


def bundle(entries: list[Entry], here: str | None, *, exact: bool) -> Bundle:
    rows, tints, parents = [], {}, {entry.parent for entry in entries}
    for index, (lead, entry) in enumerate(_walk(entries, here)):
        marker, message = _here(entry, here, exact), markup.one_line(entry.node.manifest.moment.message, 120)
        words = [
            *(map(markup.badge, entry.names) if entry.names else [markup.span(_kind(entry), markup.MUTED)]),
            message and markup.span(message, "margin-left:4px"),
            marker
            and markup.span(
                marker, f"color:{markup.GOOD};font-weight:600;margin-left:4px;white-space:nowrap"
            ),
        ]
        if marker:
            tints[index] = markup.GOOD
        graph = _graph(lead, entry, has_children=entry.node.id in parents, is_here=bool(marker))
        indent = _MARGIN + 3 + len(lead) // 2 * _LANE
        cell, age, size, short = _facts(entry)
        rows.append(
            [
                f'{graph}<div style="margin-left:{indent}px">{" ".join(filter(None, words))}</div>',
                markup.span(cell, f"{markup.MONO};{markup.MUTED};{_CLIPPED}"),
                age,
                size,
                markup.span(short, f"{markup.MONO};{markup.MUTED}"),
            ]
        )
    html = markup.html_table(_HEADS, rows, _NUMBERS, tints) if entries else escape(_EMPTY)
    return {"text/plain": text(entries, here, exact=exact), "text/html": html}
