"""Keeps each step's output on the host, for a page that wasn't there, the panel and the cache."""

from __future__ import annotations

from collections.abc import Callable

from zeish_kernel.base.tasks import Tasks
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.context import Context
from zeish_kernel.kernel.message import Json, Message
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.kernel.transcript import Transcript


class StepOutputs:
    def __init__(self, context: Context, timeline: Timeline, is_wanted: Callable[[], bool]) -> None:
        self._context = context
        self._timeline = timeline
        self.is_wanted = is_wanted
        self._live: dict[str, tuple[Cell, Transcript]] = {}
        """By request, until its idle."""
        self._unwritten: dict[str, Json] = {}
        self._tasks = Tasks()
        context.frontend.listeners.append(self._hear)

    async def _hear(self, channel: str, message: Message) -> None:
        cell, request = self._context.current, message.parent_id
        if channel != "iopub":
            return
        if message.kind != "status":
            if cell and cell.request.id == request and not (cell.silent or cell.repeats) and self.is_wanted():
                self._live.setdefault(request, (cell, Transcript()))
            if request in self._live and not self._context.frontend.widget_updates.captures(request):
                self._live[request][1].add(message)
        elif message.is_idle and request in self._live:
            cell, transcript = self._live.pop(request)
            if cell.step:
                self._unwritten[cell.step.id] = transcript.summary()
                self._tasks.spawn(self._write(cell.step.id))

    async def _write(self, step: str) -> None:
        try:
            await self._timeline.files.write(f"output {step}", self._unwritten[step])
        finally:
            del self._unwritten[step]

    def running(self, step: str) -> Transcript | None:
        return next(
            (shown for cell, shown in self._live.values() if cell.step and cell.step.id == step), None
        )

    async def of(self, step: str) -> Json | None:
        """A transcript's summary, if that is kept."""
        if transcript := self.running(step):
            return transcript.summary()
        return self._unwritten.get(step) or await self._timeline.files.read(f"output {step}")

    async def close(self) -> None:
        await self._tasks.wait()
