"""E2B's code interpreter: `/execute` and `/contexts`."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import asdict

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import SandboxException
from zeish_kernel.kernel.message import Json
from zeish_kernel.sandboxes.languages import context_id
from zeish_kernel.server.bodies import as_object
from zeish_kernel.server.e2b.base import ACCESS, GONE, TRAFFIC, SandboxRoute

_HEAD_SECONDS = 2
_PING_SECONDS = 120


def _line(kind: str, **fields: object) -> bytes:
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


def _result(result: r.Result) -> Json:
    """E2B shows a text without the quotes of its `repr`."""
    fields = {name: value for name, value in vars(result).items() if value is not None}
    if chart := fields.pop("chart_data", None):
        fields["chart"] = chart
    if (text := result.text) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        fields["text"] = text[1:-1]
    return fields


def _lines(event: r.CodeEvent) -> Iterator[bytes]:
    if output := event.output:
        yield _line("stderr" if output.error else "stdout", text=output.line, timestamp=output.timestamp)
    if event.result:
        yield _line("result", **_result(event.result))
    if done := event.execution:
        yield _line("number_of_executions", execution_count=done.execution_count)
        if done.error:
            yield _line("error", **asdict(done.error))
        yield _line("end_of_execution")


class Interpreter(SandboxRoute):
    def reason_of(self, error: SandboxException) -> str | None:
        """Of most refusals, the JavaScript client shows only the status line."""
        return re.sub(r"[^ -~]|<", "?", error.cause[:200])


class Execute(Interpreter):
    """The client keeps the timeout: it hangs up, which interrupts the cell."""

    label, methods = "E2BExecute", ("POST",)
    _running = False

    async def answer(self) -> None:
        given = as_object(await self.whole_body())
        await self.require_running()
        self._running, ticks = True, itertools.count(1)

        def ping() -> bytes:
            """The answer's head goes early, since clients wait less long for that than for a cell."""
            return b"" if next(ticks) % (_PING_SECONDS // _HEAD_SECONDS) else _line("keepalive")

        with self.every(_HEAD_SECONDS, ping):
            async with self.stream(
                ops.RunCode,
                code=given.get("code"),
                context_id=given.get("context_id") or None,
                language=given.get("language") or None,
                envs=given.get("env_vars"),
                timeout=0,
                stream=True,
                json_values=True,
            ) as events:
                async for event in events:
                    self.write(b"".join(_lines(event)))
                    if not event.execution:  # the last lines go out with the answer's end
                        await self.flush()

    @property
    def _is_paused(self) -> bool:
        box = self.host.boxes.get(self.sandbox_id)
        return box.info.state == r.SandboxState.PAUSED if box else bool(self.host.paused.get(self.sandbox_id))

    def fail(self, error: SandboxException) -> None:
        if self._running and isinstance(error, GONE) and not self._is_paused:
            self.connection.close()  # the client then asks how the sandbox is, and says that it ended
        elif self._headers_written:
            self.write(_line("error", name=type(error).__name__, value=str(error), traceback=""))
        else:
            super().fail(error)


class Contexts(Interpreter):
    """The synchronous Python client sends only the traffic token here. None of these runs the caller's code."""

    label, tokens = "E2BContexts", (TRAFFIC, ACCESS)

    def initialize(self, methods: tuple[str, ...]) -> None:
        self.methods = methods

    async def answer(self) -> None:
        given, posted = as_object(await self.whole_body()), self.request.method == "POST"
        if name := self.path_kwargs.get("id"):
            await self.call(ops.RestartContext if posted else ops.RemoveContext, context_id=name)
            self.reply(None)
        elif posted:
            options = {name: given.get(name) or None for name in ("language", "cwd")}
            self.reply(asdict(await self.call(ops.CreateContext, **options)))
        else:
            self.reply([*map(asdict, await self._listing())])

    async def _listing(self) -> list[r.Context]:
        """E2B always has one for JavaScript. Ours can be used by that id, and starts only then."""
        contexts, name = await self.call(ops.ListContexts), context_id("javascript")
        if "javascript" in await self.call(ops.ListLanguages) and all(one.id != name for one in contexts):
            contexts.insert(1, r.Context(name, "javascript", contexts[0].cwd))
        return contexts
