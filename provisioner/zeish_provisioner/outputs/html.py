"""A guest's HTML: sanitized in the page, or whole in a sandboxed frame.

The patterns here only choose between the two. Markup that slips past them still meets the sanitizer.
"""

from __future__ import annotations

import re
from functools import cache
from html import escape
from typing import TYPE_CHECKING

from zeish_kernel.base.text import encodable

if TYPE_CHECKING:
    import nh3

_NEEDS_FRAME = re.compile(
    r"<(?:script|iframe|object|embed|svg|math|canvas|form|link|template|select|textarea)[\s/>]"
    r"|<[a-z][^<>]*?(?:\son[a-z]{3,30}\s*=|javascript:)",
    re.I,
)
_STYLE = re.compile(r"<style\b[^<>]*>(.*?)(?:</style|\Z)", re.I | re.S)
_SCRIPT = re.compile(r"<script\b.*?(?:</script>|\Z)", re.I | re.S)
_HEIGHT = re.compile(r"""(?<![\w-])height["']?\s?[:=]\s?["']?(\d{2,4})(?![\d%])""", re.I)

_MORE_TAGS = {"audio", "video", "source", "tfoot", "font", "label", "input", "button", "progress", "meter"}
_MORE_TAGS |= {"section", "main", "address", "big", "fieldset", "legend"}
# No `name`, which shadows the document's own properties, and no `data-*`, which runs JupyterLab's commands.
_ATTRIBUTES = {
    "*": {
        "class",
        "id",
        "style",
        "title",
        "lang",
        "dir",
        "role",
        "hidden",
        "align",
        "valign",
        "width",
        "height",
    },
    "a": {"href", "download"},
    "img": {"src", "alt"},
    "audio": {"src", "controls", "loop", "muted", "autoplay"},
    "video": {"src", "controls", "loop", "muted", "autoplay", "poster"},
    "source": {"src", "type"},
    "table": {"border", "cellpadding", "cellspacing", "bgcolor"},
    "td": {"colspan", "rowspan", "bgcolor"},
    "th": {"colspan", "rowspan", "bgcolor", "scope", "halign"},
    "col": {"span"},
    "colgroup": {"span"},
    "ol": {"start", "type", "reversed"},
    "font": {"color", "size", "face"},
    "details": {"open"},
    "label": {"for"},
    "input": {"checked", "disabled"},
    "progress": {"value", "max"},
    "meter": {"value", "min", "max"},
}


@cache
def _cleaner() -> nh3.Cleaner:
    import nh3

    return nh3.Cleaner(
        tags=nh3.ALLOWED_TAGS | _MORE_TAGS,
        clean_content_tags={"script", "style", "title"},
        attributes=_ATTRIBUTES,
        generic_attribute_prefixes={"aria-"},
        tag_attribute_values={"input": {"type": {"checkbox", "radio"}}},
        url_schemes={"http", "https", "mailto", "data"},
        link_rel=None,
    )


def contain(source: str) -> str:
    if "<" not in source:
        return source
    source = encodable(source)
    if _NEEDS_FRAME.search(source):
        return _framed(source)
    clean, sheets = _cleaner().clean(source), _STYLE.findall(source)
    if not sheets and "style=" not in clean:
        return clean
    from zeish_provisioner.outputs import css

    rules = css.scoped("\n".join(sheets)) if sheets else ""
    # Layout containment keeps `position: fixed` off the rest of the page. The inner box has no
    # siblings, which a selector that starts with `~` would reach.
    box = f'<div style="contain:layout;overflow:auto"><div class="{css.SCOPE}">{clean}</div></div>'
    return f"<style>{rules}</style>{box}" if rules else box


def _framed(source: str) -> str:
    """Without `allow-same-origin` a frame has no origin: no cookies, no access to the page or the server.

    It can still read its parent's base address, which may hold a token, so it sits in a second frame.
    """
    # With this, a frame is transparent, and its text and its media queries follow the notebook's theme.
    head = '<!doctype html><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
    page = f"{head}<style>body{{font:14px sans-serif}}</style>{source}"
    outer = f'{head}<base href="https://output.invalid/">{_frame(page, "position:fixed;inset:0")}'
    box = f"height:{_height(source)}px;resize:vertical;overflow:hidden;padding-bottom:10px"
    return f'<div style="{box}">{_frame(outer)}</div>'


def _frame(page: str, style: str = "") -> str:
    return (
        '<iframe sandbox="allow-scripts" referrerpolicy="no-referrer" title="Contained output" '
        f'style="width:100%;height:100%;border:0;{style}" srcdoc="{escape(page)}"></iframe>'
    )


def _height(source: str) -> int:
    """A guess, since such a frame can't size itself. The user can drag its corner."""
    markup = _SCRIPT.sub("", source)
    if not markup.strip():
        return 40
    stated = max(map(int, _HEIGHT.findall(markup)), default=0)
    return min(stated + 30, 1200) if stated >= 100 else 400
