"""Shows a fork in its cell: each clone's output under its label, and a progress bar."""

from __future__ import annotations

import os
import time
from collections import defaultdict

from zeish_kernel.fork.clone import Outcome
from zeish_kernel.fork.pool import Watcher
from zeish_kernel.kernel.execution import field_of
from zeish_kernel.kernel.frontend import Frontend
from zeish_kernel.kernel.message import Json, Message
from zeish_kernel.magics.views import fork as view

_WIDGET = "application/vnd.jupyter.widget-view+json"
_LONGEST_LINE = 1 << 16
_REDRAW_SECONDS = 0.25


class ForkDisplay(Watcher):
    def __init__(self, frontend: Frontend, request: Message, labels: list[str]) -> None:
        self._frontend = frontend
        self._request = request
        self._labels = labels
        self._id = os.urandom(8).hex()
        self._unfinished: dict[tuple[int, str], str] = defaultdict(str)
        self._running = self._done = self._failed = 0
        self._drawn = 0.0
        self._began = time.monotonic()

    async def open(self) -> None:
        await self._draw("display_data")

    async def close(self, outcomes: list[Outcome], kept: list[str | None], into: str) -> None:
        await self._draw("update_display_data")
        seconds = time.monotonic() - self._began
        await self._frontend.show(view.table(self._labels, outcomes, kept, into, seconds), self._request)

    async def _draw(self, kind: str) -> None:
        self._drawn = time.monotonic()
        data = view.progress(len(self._labels), self._running, self._done, self._failed)
        content = {"data": data, "metadata": {}, "transient": {"display_id": self._id}}
        await self._frontend.publish(kind, content, self._request)

    async def _redraw(self) -> None:
        if len(self._labels) <= 64 or time.monotonic() - self._drawn > _REDRAW_SECONDS:
            await self._draw("update_display_data")

    async def started(self, index: int) -> None:
        self._running += 1
        await self._redraw()

    async def finished(self, index: int, outcome: Outcome) -> None:
        for stream in ("stdout", "stderr"):
            if self._unfinished[index, stream]:
                await self._write(index, stream, "\n")
            del self._unfinished[index, stream]
        error = outcome.execution.error
        if error and error.name != "KeyboardInterrupt":
            await self._write(index, "stderr", f"{error.name}: {error.value[:2000]}\n")
        self._running -= 1
        self._done += 1
        self._failed += error is not None
        await self._redraw()

    async def output(self, index: int, message: Message) -> None:
        content = message.content
        if message.kind == "stream":
            stream = "stderr" if content.get("name") == "stderr" else "stdout"
            await self._write(index, stream, str(content.get("text", "")))
        elif message.kind in ("display_data", "update_display_data", "execute_result"):
            await self._display(index, message.kind, content)

    async def _write(self, index: int, stream: str, text: str) -> None:
        """Whole lines only, so that two clones never share one. Of a redrawn line, its last state."""
        *lines, rest = (self._unfinished[index, stream] + text).split("\n")
        if len(rest) > _LONGEST_LINE:
            lines.append(rest)
            rest = ""
        self._unfinished[index, stream] = rest
        if lines:
            states = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
            await self._frontend.say("\n".join(f"[{index}] {line}" for line in states), self._request, stream)

    async def _display(self, index: int, kind: str, content: Json) -> None:
        # A clone's widget would have no kernel behind it.
        data = {mime: value for mime, value in field_of(content, "data").items() if mime != _WIDGET}
        if kind == "execute_result" and set(data) <= {"text/plain"}:
            return  # the table shows it
        name = field_of(content, "transient").get("display_id")
        transient = {"display_id": f"{self._id}-{index}-{name}"} if name else {}
        if kind != "update_display_data":
            kind = "display_data"
            await self._frontend.show(view.label(index, self._labels[index]), self._request)
        shown = {"data": data, "metadata": field_of(content, "metadata"), "transient": transient}
        await self._frontend.publish(kind, shown, self._request)
