"""MIME bundles. A type passes only if it is listed here, since any extension may render one by running it."""

import base64
import re
from typing import Any

from zeish_kernel.base.text import encodable
from zeish_kernel.kernel.message import FORK_TABLE, Json
from zeish_kernel.magics.views.markup import one_line
from zeish_provisioner.outputs import html, markdown

CURE = 'set `outputs = "trusted"` in your own zeish.toml if you trust this kernel\'s code'
_PLOTLY = "application/vnd.plotly.v1+json"
_INERT = frozenset(
    {
        *("text/plain", "text/latex", "text/csv", "application/json", "application/pdf"),
        *("image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp"),
        "application/vnd.jupyter.widget-view+json",
        FORK_TABLE,  # only an id: the extension asks the host for the table
        "application/papermill.record+json",
        *(f"application/scrapbook.scrap.{encoder}+json" for encoder in ("json", "text", "pandas")),
    }
)
_ACTIVE_SVG = re.compile(r"<(?:script|foreignObject|iframe|embed)|[\s\"'/]on[a-z]+\s*=|javascript:", re.I)
_PLOTLY_WORDS = ("displayModeBar", "doubleClick", "scrollZoom", "locale")
_PLOTLY_BUTTONS = ("modeBarButtonsToAdd", "modeBarButtonsToRemove")


def fields(value: Any) -> Json:
    """A copy of a JSON object. When a frontend copies `__proto__`, what it holds become fields too."""
    return {key: item for key, item in value.items() if key != "__proto__"} if isinstance(value, dict) else {}


def objects(value: Any) -> list[Json]:
    return [fields(item) for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def within(source: Any) -> Json:
    """A copy of anything that may have `data` and `metadata`, with those contained."""
    holder = fields(source)
    if "data" in holder:
        holder["data"] = _contain(fields(holder["data"]))
        if "metadata" in holder:
            holder["metadata"] = {
                key: _not_isolated(value) if isinstance(value, dict) else value
                for key, value in _not_isolated(holder["metadata"]).items()
            }
    return holder


def _not_isolated(metadata: Any) -> Json:
    """JupyterLab parses an `isolated` output a second time, in a frame that has the page's rights."""
    return {key: value for key, value in fields(metadata).items() if key != "isolated"}


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    return "".join(line for line in lines if isinstance(line, str))


def svg_url(source: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(source).decode()}"


def _contain(bundle: Json) -> Json:
    kept: Json = {}
    dropped = []
    for mime, value in bundle.items():
        if mime in _INERT:
            kept[mime] = value
        elif mime == "text/html":
            kept[mime] = html.contain(_text(value))
        elif mime == _PLOTLY:
            kept[mime] = _figure(fields(value))
        elif mime == "text/markdown":
            if markdown.is_plain(text := _text(value)):
                kept[mime] = text
            elif "text/html" not in bundle:
                kept["text/html"] = html.contain(markdown.to_html(text))
        elif mime == "image/svg+xml":
            # JupyterLab shows every SVG as an image, where no script runs. Exported pages inline it.
            if not _ACTIVE_SVG.search(text := _text(value)):
                kept[mime] = text
            elif "text/html" not in bundle:
                kept["text/html"] = f'<img src="{svg_url(encodable(text).encode())}">'
        else:
            dropped.append(mime)
    if dropped:
        note = f"An output of type {one_line(', '.join(dropped), 120)} was dropped, as it could run script: {CURE}."
        kept["text/plain"] = f"{_text(kept.get('text/plain'))}\n{note}".lstrip("\n")
    return kept


def _figure(figure: Json) -> Json:
    """plotly.js cleans a figure's own text, but believes its `config`: addresses, and buttons' markup."""
    if "config" in figure:
        config: Json = {}
        for key, value in fields(figure["config"]).items():
            if isinstance(value, int | float) or key in _PLOTLY_WORDS or key == "toImageButtonOptions":
                config[key] = value
            elif key in _PLOTLY_BUTTONS and isinstance(value, list):
                config[key] = [name for name in value if isinstance(name, str)]
        figure["config"] = config
    return figure
