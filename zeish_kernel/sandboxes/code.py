"""Running cells: in a sandbox, or in throw-away clones of it."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import astuple, replace

from zeish_guest.wire import CHART_FORM, DATA_FORM, DEFAULT_CONTEXT, VALUE_FORM
from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import TimeoutException
from zeish_kernel.kernel import execution as core
from zeish_kernel.kernel.cell import CellTimedOut
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.sandboxes import branch, languages
from zeish_kernel.sandboxes.box import Box, plain
from zeish_kernel.sandboxes.host import Host, handles


def _result(output: core.Output) -> r.Result:
    return r.Result.of(plain(output.data), output.is_value)


def _execution(done: core.Execution) -> r.Execution:
    failure = done.error
    error = r.ExecutionError(*map(plain, astuple(failure))) if failure else None
    logs = r.Logs([*map(plain, done.stdout)], [*map(plain, done.stderr)])
    return r.Execution([*map(_result, done.outputs)], logs, error, done.count)


class _Reporter:
    """Reports what an execution has kept, so that its room bounds the events too."""

    def __init__(self, execution: core.Execution) -> None:
        self.news = asyncio.Event()
        self._execution = execution
        self._counts = [0, 0, 0]
        self._unsent: deque[r.OutputMessage | core.Output] = deque()

    def hear(self) -> None:
        done, now = self._execution, time.time_ns()
        self._unsent += (r.OutputMessage(text, now, False) for text in done.stdout[self._counts[0] :])
        self._unsent += (r.OutputMessage(text, now, True) for text in done.stderr[self._counts[1] :])
        self._unsent += map(replace, done.outputs[self._counts[2] :])  # an update changes the original
        self._counts = [len(done.stdout), len(done.stderr), len(done.outputs)]
        self.news.set()

    def events(self) -> Iterator[r.CodeEvent]:
        while self._unsent:
            if isinstance(item := self._unsent.popleft(), core.Output):
                yield r.CodeEvent(result=_result(item))
            else:
                yield r.CodeEvent(output=replace(item, line=plain(item.line)))


async def _run(
    box: Box, operation: ops.RunCode, into: core.Execution, hear: Callable[[], None]
) -> core.Execution:
    name, code = await languages.choose(box.live, operation)
    context, language = box.live.contexts[name], box.live.contexts.language_of(name)
    around = languages.around(language, operation.envs)
    if (last := box.greeted.get(name)) != (machine := box.machine.id):
        # The host's zone may have no name in the guest.
        envs = {key: text for key, text in box.session.runtime.guest_env().items() if key != "TZ"}
        if greeting := languages.greeting(language, envs, reseed=not last):
            around = (greeting + around[0], around[1]) if around else (greeting, "")
    forms = (DATA_FORM, CHART_FORM, *[VALUE_FORM] * bool(operation.json_values))
    box.log.add("code", operation.code, operation.envs)
    try:
        timeout = operation.timeout or None
        box.greeted[name] = machine
        is_plain = name == DEFAULT_CONTEXT and not operation.envs
        async with branch.step(box, code, is_cell=is_plain) as act:

            def heard(message: Message) -> None:
                act.hear(message)
                if operation.stream:
                    hear()

            done = await context.run(
                code, heard, operation.envs, timeout, forms=forms, around=around, into=into
            )
            act.failed, act.count = bool(done.error), done.count or 0
        return done
    except CellTimedOut as late:
        if not late.execution:
            box.greeted[name] = last or ""
        stuck = "it goes on" if late.execution else "an earlier cell is stuck"
        error = TimeoutException(
            late.cause, f"raise `timeout`, or give 0 for none. If {stuck}, restart its context"
        )
        raise error.of_cell(_execution(late.execution or core.Execution()), bool(late.execution)) from None


@handles(ops.RunCode)
async def run_code(host: Host, operation: ops.RunCode) -> AsyncGenerator[r.CodeEvent]:
    box = host.box(operation.sandbox_id)
    reporter = _Reporter(done := core.Execution(room=box.output_room))
    running = asyncio.create_task(_run(box, operation, done, reporter.hear))
    running.add_done_callback(lambda _: reporter.news.set())
    with host.unread.holding(operation, done):
        try:
            has_ended = False
            while not has_ended:
                await reporter.news.wait()
                reporter.news.clear()
                has_ended = running.done()
                for event in reporter.events():
                    yield event
            running.result()
            if done.error:
                host.box(operation.sandbox_id)  # a kill or the end of its lifetime is not the code's error
            yield r.CodeEvent(execution=_execution(done))
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)


@handles(ops.MapCode)
async def map_code(host: Host, operation: ops.MapCode) -> list[r.Execution]:
    from zeish_kernel.cluster.placement import runner_on
    from zeish_kernel.fork.clone import Task
    from zeish_kernel.fork.pool import run_all

    session = host.box(operation.sandbox_id).live
    tasks = [
        Task(index, operation.code, "item", item, operation.timeout or None, wants_value=False)
        for index, item in enumerate(operation.items)
    ]
    if not tasks:
        return []
    host.box(operation.sandbox_id).log.add("code", operation.code)
    if operation.on == "ray":
        await session.workspace.complete(session.machine)
    async with (
        session.frozen(Turn.WAIT) as node,
        runner_on(operation.on, session.runtime, session.workspace, node, len(tasks)) as runner,
    ):
        outcomes = await run_all(host, node, runner, tasks, jobs=operation.jobs)
    with host.unread.holding(operation, *(outcome.execution for outcome in outcomes)):
        return [_execution(outcome.execution) for outcome in outcomes]
