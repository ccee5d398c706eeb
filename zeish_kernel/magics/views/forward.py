"""What `%forward` shows."""

from html import escape

from zeish_kernel.magics.views import markup
from zeish_kernel.magics.views.markup import Bundle

_ELSEWHERE = "If Jupyter runs on another computer, first run this on yours:"


def bundle(port: int, url: str, tunnel: str) -> Bundle:
    link = f'<a href="{escape(url)}" target="_blank" rel="noopener noreferrer">{escape(url)}</a>'
    hint = f"{markup.span(_ELSEWHERE, markup.MUTED)} {markup.span(tunnel, markup.MONO)}"
    return {
        "text/plain": f"Port {port} is at {url}\n{_ELSEWHERE} {tunnel}",
        "text/html": f'<div class="{markup.NO_MATH}">Port <b>{port}</b> is at {link}<br>{hint}</div>',
    }
