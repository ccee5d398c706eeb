"""What one cell has shown, as a page would have it, held to a size. Free of I/O."""

from __future__ import annotations

import json
import re
from collections import deque
from dataclasses import dataclass

from zeish_kernel.base.fields import field_of
from zeish_kernel.kernel.message import NOTE, Json, Message

MOST_BYTES = 4 << 20
_OVERHEAD = 100
_MERGED = 16 << 10
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.M)
_DISPLAYS = ("display_data", "execute_result", "update_display_data")


@dataclass
class _Output:
    kind: str
    content: Json
    is_note: bool
    size: int = 0

    @property
    def display(self) -> str:
        return str(field_of(self.content, "transient").get("display_id") or "")


class Transcript:
    def __init__(self) -> None:
        self.version = 0
        self._outputs: deque[_Output] = deque()
        self._by_display: dict[str, list[_Output]] = {}
        self._size = 0
        self._is_cut = self._clears_next = False

    def add(self, message: Message) -> None:
        output = _Output(message.kind, message.content, NOTE in message.metadata)
        if output.kind == "clear_output":
            self._clears_next = True
            if not output.content.get("wait"):
                self._clear()
        elif output.kind == "update_display_data" and output.display in self._by_display:
            for shown in self._by_display[output.display]:
                new = {part: field_of(output.content, part) for part in ("data", "metadata")}
                self._set(shown, {**shown.content, **new})
        elif output.kind in ("stream", "error", *_DISPLAYS):
            if self._clears_next and output.kind != "update_display_data":
                self._clear()
            self._append(output)
        else:
            return
        self.version += 1
        while self._size > MOST_BYTES:
            self._drop_oldest()

    def _clear(self) -> None:
        self._outputs.clear()
        self._by_display, self._size, self._is_cut, self._clears_next = {}, 0, False, False

    def _append(self, output: _Output) -> None:
        content = output.content
        if output.kind == "stream":
            name, text = (
                "stderr" if content.get("name") == "stderr" else "stdout",
                str(content.get("text", "")),
            )
            last = self._outputs[-1] if self._outputs else None
            if (
                last
                and (last.kind, last.content.get("name"), last.is_note) == ("stream", name, output.is_note)
                and last.size < _MERGED
            ):
                self._size -= self._outputs.pop().size
                text = last.content["text"] + text
            text = _OVERWRITTEN.sub("", text) if "\r" in text else text
            self._is_cut |= len(text) > MOST_BYTES - _OVERHEAD
            content = {"name": name, "text": text[_OVERHEAD - MOST_BYTES :]}
        elif output.display:
            self._by_display.setdefault(output.display, []).append(output)
        self._outputs.append(output)
        self._set(output, content)

    def _set(self, output: _Output, content: Json) -> None:
        size = _OVERHEAD + len(content["text"] if output.kind == "stream" else json.dumps(content))
        self._size += size - output.size
        output.content, output.size = content, size

    def _drop_oldest(self) -> None:
        output, self._is_cut = self._outputs.popleft(), True
        self._size -= output.size
        if shown := self._by_display.get(output.display):
            del shown[0]
            if not shown:
                del self._by_display[output.display]

    def summary(self) -> Json:
        """`cut` says that its start is missing. An update among the `outputs` is of an earlier cell's display."""
        outputs = [{"kind": one.kind, "content": one.content, "note": one.is_note} for one in self._outputs]
        return {"outputs": outputs, "cut": self._is_cut}
