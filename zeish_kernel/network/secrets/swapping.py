"""Puts values for placeholders into a request's headers, and takes them out of its reply. Free of I/O."""

from __future__ import annotations

import base64
import contextlib
import json
import re
from collections.abc import Sequence
from urllib.parse import quote

from zeish_kernel.base.proxy.messages import Headers
from zeish_kernel.settings.secrets import PLACEHOLDER, Secret

_MOST_SWAPS = 16
_BASIC = re.compile(r"(?i)(basic +)([a-z0-9+/]+=*)")


class Swap:
    """For one request, given the secrets that may go to its host."""

    def __init__(self, secrets: Sequence[Secret]) -> None:
        self.used: set[str] = set()
        self._secrets = secrets
        self._swaps = 0
        self._back: dict[bytes, bytes] = {}
        self._held = b""
        for secret in secrets:
            if value := secret.credential:
                in_json = json.dumps(value)[1:-1]
                forms = (value, quote(value), quote(value, safe=""), in_json, in_json.replace("/", "\\/"))
                self._back |= dict.fromkeys(map(str.encode, forms), secret.placeholder.encode())

    def _filled(self, text: str) -> str:
        for secret in self._secrets:
            if not secret.header and (count := text.count(secret.placeholder)):
                self._swaps += count
                if self._swaps > _MOST_SWAPS:
                    raise ValueError(f"it has over {_MOST_SWAPS} placeholders")
                self.used.add(secret.name)
                text = text.replace(secret.placeholder, secret.value)
        return text

    def _value(self, text: str) -> str:
        login = ""
        if basic := _BASIC.fullmatch(text):
            with contextlib.suppress(ValueError):
                login = base64.b64decode(basic[2]).decode("latin-1")
        if not basic or PLACEHOLDER not in login or (real := self._filled(login)) == login:
            return self._filled(text)
        encoded = base64.b64encode(real.encode("latin-1"))
        self._back[encoded.rstrip(b"=")] = basic[2].rstrip("=").encode()
        self._back[encoded] = basic[2].encode()
        return basic[1] + encoded.decode()

    def outward(self, headers: Headers) -> Headers:
        """Raises ValueError."""
        ours = {secret.header.lower(): secret for secret in self._secrets if secret.header}
        self.used.update(secret.name for secret in ours.values())
        theirs = [(name, self._value(value)) for name, value in headers if name.lower() not in ours]
        return [*theirs, *((secret.header, secret.value) for secret in ours.values())]

    def whole(self, data: bytes) -> bytes:
        return self.piece(data, last=True)

    def piece(self, data: bytes, *, last: bool = False, same_length: bool = False) -> bytes:
        """Only an end that may begin a value waits for the next piece, so a stream keeps its pace."""
        data, parts, done = self._held + data, [], 0
        end = len(data) if last else self._doubtful_from(data, 0)
        places = {form: at for form in self._back if (at := data.find(form)) >= 0}
        while places:
            form = min(places, key=lambda form: (places[form], -len(form)))
            if places[form] >= end:
                break
            shown = self._back[form]
            parts += [
                data[done : places[form]],
                shown.ljust(len(form), b"-")[: len(form)] if same_length else shown,
            ]
            if (done := places[form] + len(form)) > end:
                end = self._doubtful_from(data, done)
            places = {
                f: at for f, old in places.items() if (at := old if old >= done else data.find(f, done)) >= 0
            }
        self._held = data[end:]
        return b"".join([*parts, data[done:end]])

    def _doubtful_from(self, data: bytes, start: int) -> int:
        end = len(data)
        for form in self._back:
            at = max(start, len(data) - len(form) + 1) - 1
            while (at := data.find(form[:1], at + 1, end)) >= 0:
                if form.startswith(data[at:]):
                    end = at
        return end
