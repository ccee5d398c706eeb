"""Shows a fork in its cell: each clone's progress, and its output under its label."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from zeish_kernel.base.fields import field_of
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.fork.clone import Outcome
from zeish_kernel.fork.pool import Watcher
from zeish_kernel.kernel.execution import Failure
from zeish_kernel.kernel.frontend import Frontend
from zeish_kernel.kernel.message import Json, Message
from zeish_kernel.magics.clone_widgets import CloneWidgets
from zeish_kernel.magics.views import fork as view

_WIDGET = "application/vnd.jupyter.widget-view+json"
_LONGEST_LINE = 1 << 16
_REDRAW_SECONDS = 0.25
_MOST_TRACEBACKS = 3
_MOST_BARS = 3


@dataclass
class _Running:
    unfinished: dict[str, str] = field(default_factory=lambda: defaultdict(str))
    """By stream, the line that has no end yet."""
    latest: str = ""
    widgets: CloneWidgets = field(default_factory=CloneWidgets)
    shown: list[str] = field(default_factory=list)
    """The comms of the widgets that it has displayed."""

    @property
    def bars(self) -> list[str]:
        """The first is the outermost loop's."""
        comms = dict.fromkeys([*self.shown[:1], *self.shown[1 - _MOST_BARS :]])
        return [text for comm in comms if (text := self.widgets.text(comm))]


def _last_state(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


class ForkDisplay(Watcher):
    def __init__(self, frontend: Frontend, request: Message, labels: list[str]) -> None:
        self.id = os.urandom(8).hex()
        self._frontend = frontend
        self._request = request
        self._labels = labels
        self._running: dict[int, _Running] = {}
        self._ended: Counter[str] = Counter()
        self._traced: set[str] = set()
        self._stale = asyncio.Event()

    @contextlib.asynccontextmanager
    async def live(self) -> AsyncIterator[None]:
        await self._draw("display_data")
        (tasks := Tasks()).spawn(self._keep_drawn())
        try:
            yield
        finally:
            await tasks.cancel()
        await self._draw("update_display_data")

    async def _keep_drawn(self) -> None:
        while await self._stale.wait():
            self._stale.clear()
            await self._draw("update_display_data")
            await asyncio.sleep(_REDRAW_SECONDS)

    async def _draw(self, kind: str) -> None:
        clones = [
            (index, self._labels[index], "  ".join(clone.bars) or clone.latest)
            for index, clone in sorted(self._running.items())
        ]
        data = view.progress(len(self._labels), self._ended, clones)
        content = {"data": data, "metadata": {}, "transient": {"display_id": self.id}}
        await self._frontend.publish(kind, content, self._request)

    async def started(self, index: int) -> None:
        self._running[index] = _Running()
        self._stale.set()

    async def finished(self, index: int, outcome: Outcome) -> None:
        clone = self._running[index]
        for stream in [stream for stream, line in clone.unfinished.items() if line]:
            await self._write(index, stream, "\n")
        for bar in clone.bars:
            await self._write(index, "stdout", f"{bar}\n")
        if outcome.ending == "failed" and outcome.execution.error:
            await self._write(index, "stderr", f"{self._explain(outcome.execution.error)}\n")
        del self._running[index]
        self._ended[outcome.ending] += 1
        self._stale.set()

    def _explain(self, error: Failure) -> str:
        """A sweep's clones tend to fail alike, so each type of error gets one traceback."""
        if not error.traceback or error.name in self._traced or len(self._traced) == _MOST_TRACEBACKS:
            return f"{error.name}: {error.value[:2000]}"
        self._traced.add(error.name)
        return error.traceback[-10_000:].strip("-\n")

    async def output(self, index: int, message: Message) -> None:
        content = message.content
        if message.kind == "stream":
            stream = "stderr" if content.get("name") == "stderr" else "stdout"
            await self._write(index, stream, str(content.get("text", "")))
        elif message.kind in ("display_data", "update_display_data", "execute_result"):
            await self._display(index, message.kind, content)
        elif message.kind in ("comm_open", "comm_msg"):
            self._running[index].widgets.update(content)
            self._stale.set()

    async def _write(self, index: int, stream: str, text: str) -> None:
        """Whole lines only, so that two clones never share one. Of a redrawn line, its last state."""
        clone = self._running[index]
        *lines, rest = (clone.unfinished[stream] + text).split("\n")
        if "\r" in rest.rstrip("\r"):
            rest = rest[rest.rstrip("\r").rindex("\r") + 1 :]
        if len(rest) > _LONGEST_LINE:
            lines.append(rest)
            rest = ""
        clone.unfinished[stream] = rest
        clone.latest = _last_state(rest or "".join(lines[-1:]))[:1000] or clone.latest
        self._stale.set()
        if lines:
            text = "\n".join(f"[{index}] {_last_state(line)}" for line in lines)
            await self._frontend.say(text, self._request, stream)

    async def _display(self, index: int, kind: str, content: Json) -> None:
        clone, data = self._running[index], dict(field_of(content, "data"))
        if _WIDGET in data:
            comm = str(field_of(data, _WIDGET).get("model_id"))[:255]
            del data[_WIDGET]
            if clone.widgets.text(comm):
                clone.shown = [*clone.shown[:1], *clone.shown[1:][-_MOST_BARS:], comm]
                return self._stale.set()
        if kind == "execute_result" and set(data) <= {"text/plain"}:
            return  # the table shows it
        name = field_of(content, "transient").get("display_id")
        transient = {"display_id": f"{self.id}-{index}-{name}"} if name else {}
        if kind != "update_display_data":
            kind = "display_data"
            await self._frontend.show(view.label(index, self._labels[index]), self._request)
        shown = {"data": data, "metadata": field_of(content, "metadata"), "transient": transient}
        await self._frontend.publish(kind, shown, self._request)
