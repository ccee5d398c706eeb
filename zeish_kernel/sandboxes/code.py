"""Running cells: in a sandbox, or in throw-away clones of it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import astuple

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


def _reporter(report: Callable[[r.CodeEvent], None]) -> Callable[[Message], None]:
    """Reports what an execution would keep of each message, so that its limit bounds the events too."""
    seen = core.Execution()

    def hear(message: Message) -> None:
        seen.add(message)
        for texts in (seen.stdout, seen.stderr):
            while texts:
                output = r.OutputMessage(plain(texts.pop(0)), time.time_ns(), texts is seen.stderr)
                report(r.CodeEvent(output=output))
        while seen.outputs:
            report(r.CodeEvent(result=_result(seen.outputs.pop(0))))

    return hear


async def _run(box: Box, operation: ops.RunCode, hear: Callable[[Message], None] | None) -> core.Execution:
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
                if hear:
                    hear(message)

            done = await context.run(code, heard, operation.envs, timeout, forms=forms, around=around)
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
    events: asyncio.Queue[r.CodeEvent | None] = asyncio.Queue()
    running = asyncio.create_task(
        _run(box, operation, _reporter(events.put_nowait) if operation.stream else None)
    )
    running.add_done_callback(lambda _: events.put_nowait(None))
    try:
        while event := await events.get():
            yield event
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
    done = running.result()
    if done.error:
        host.box(operation.sandbox_id)  # a kill or the end of its lifetime is not the code's error
    yield r.CodeEvent(execution=_execution(done))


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
    jobs = min(len(tasks), operation.jobs or len(tasks))
    if host.capacity is not None:
        jobs = max(1, min(jobs, host.capacity - host.machines))
    if operation.on == "ray":
        await session.workspace.complete(session.machine)
    with host.room_for(jobs):
        async with (
            session.frozen(Turn.WAIT) as node,
            runner_on(operation.on, session.runtime, session.workspace, node, len(tasks)) as runner,
        ):
            return [_execution(outcome.execution) for outcome in await run_all(runner, tasks, jobs=jobs)]
