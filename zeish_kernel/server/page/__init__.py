"""The operator's page. Its files hold no data: it asks the API, with the key that its user types."""

from __future__ import annotations

from importlib.resources import files
from typing import Any

from zeish_kernel.server.base import Handler

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class File(Handler):
    def initialize(self, content: bytes, media: str) -> None:
        self._content, self._media = content, media

    def get(self) -> None:
        self.set_header("Content-Type", f"{self._media}; charset=utf-8")
        self.set_header("Content-Security-Policy", _POLICY)
        self.write(self._content)


def rules() -> list[Any]:
    """They are read now, so that an upgrade doesn't change the page of a server that still runs."""
    served = (
        ("/", "index.html", "text/html"),
        (r"/page\.js", "page.js", "text/javascript"),
        (r"/page\.css", "page.css", "text/css"),
    )
    return [
        (path, File, {"content": (files(__name__) / name).read_bytes(), "media": media})
        for path, name, media in served
    ]
