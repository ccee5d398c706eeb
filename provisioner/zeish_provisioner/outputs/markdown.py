"""A guest's Markdown. JupyterLab doesn't sanitize it, so any with tags or links is rendered here instead."""

import os
import re
from html import escape

_TAG_OR_LINK = re.compile(r"<[^\s\d=]|\][(:]")
_MATH = re.compile(r"\$\$[^$]+\$\$|\$[^$\n`]+\$")


def is_plain(text: str) -> bool:
    return not _TAG_OR_LINK.search(text)


def to_html(text: str) -> str:
    """Unsanitized HTML. Formulas are left as they were written, for the page's MathJax."""
    from markdown_it import MarkdownIt

    mark, formulas = f"x{os.urandom(8).hex()}", []

    def set_aside(match: re.Match[str]) -> str:
        if "</" in match[0]:  # two prices, with markup between them
            return match[0]
        formulas.append(escape(match[0]))
        return f"{mark}{len(formulas) - 1}x"

    rendered: str = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(_MATH.sub(set_aside, text))
    )
    return re.sub(rf"{mark}(\d+)x", lambda match: formulas[int(match[1])], rendered)
