"""The host's side of `%%fork`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator
from dataclasses import asdict

from zeish_guest import wire
from zeish_kernel.base.fields import Fields
from zeish_kernel.cluster import placement
from zeish_kernel.errors import RequestRefused
from zeish_kernel.fork import pool
from zeish_kernel.fork.clone import Outcome, Task
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.message import FORK_TABLE, Json
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.steps import Step
from zeish_kernel.link import Reply
from zeish_kernel.magics.fork_display import ForkDisplay
from zeish_kernel.magics.lookup import snapshot_named
from zeish_kernel.magics.views import fork as view
from zeish_kernel.store.gc import MAX_KEPT
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.workspace import reports


async def fork(session: Session, cell: Cell, fields: Fields, items: list[bytes]) -> Reply:
    """`items` are pickled, and come only with `--from`: otherwise the snapshot holds them."""
    runtime, store = session.runtime, session.runtime.store
    labels, into = fields.texts("labels", pool.MAX_TASKS), fields.text("into")
    jobs, place = fields.whole("jobs"), fields.optional("on")
    tasks = _tasks(session, cell, fields, labels, items)
    if fields.flag("keep"):
        await session.timeline.check_quota()
    await cell.interruptibly(session.workspace.catch_up(session.machine, session.say, both_ways=True))
    if place == "ray" and not fields.optional("source"):
        await cell.interruptibly(session.workspace.complete(session.machine))
    interrupted = asyncio.Event()
    async with _source(session, cell, fields.optional("source")) as node:
        clones = placement.runner_on(
            place,
            runtime,
            session.workspace,
            node,
            len(tasks),
            interrupted=interrupted,
            say=session.default.say,
        )
        async with cell.interrupting(interrupted.set), clones as runner:
            display = ForkDisplay(session.default.frontend, cell.request, labels)
            began = time.monotonic()
            async with display.live():
                outcomes = await pool.run_all(
                    runtime.allowance,
                    node,
                    runner,
                    tasks,
                    jobs=jobs,
                    watcher=display,
                    interrupted=interrupted,
                )
    kept = [
        task.keep.name if task.keep and outcome.kept else None
        for task, outcome in zip(tasks, outcomes, strict=True)
    ]
    records = [_record(outcome, name) for outcome, name in zip(outcomes, kept, strict=True)]
    values = [outcome.value for outcome in outcomes]
    if nodes := [outcome.kept for outcome in outcomes if outcome.kept]:
        results = wire.encode({"into": into, "records": records}, *values, *items)
        await asyncio.to_thread(store.attach, nodes, results)
    _add_steps(session, node, tasks, outcomes)
    session.timeline.tidy()
    written = reports.some({name for outcome in outcomes for name in outcome.uncollected})
    if written and not nodes:
        runtime.notify(f"Not copied out of the clones: {written}. `--collect GLOB` saves such files.")
    await session.default.show_notices(cell)
    table = view.Table.of(labels, outcomes, kept, into, time.monotonic() - began)
    if written and nodes:
        table.summary += f" A clone's files ({written}) reach the project when you continue as that one."
    if session.autosnapshots.attended:
        await session.timeline.files.write(f"fork {display.id}", asdict(table))
    await session.default.frontend.show({**view.bundle(table), FORK_TABLE: {"id": display.id}}, cell.request)
    return Reply({"records": records, "interrupted": interrupted.is_set()}, values)


def _add_steps(session: Session, source: Node, tasks: list[Task], outcomes: list[Outcome]) -> None:
    history = session.timeline.history
    parent = history.steps.with_snapshot(source.id)
    for task, outcome in zip(tasks, outcomes, strict=True):
        if outcome.kept and task.cell:
            step = Step("clone", parent.id if parent else history.here.step, *task.cell)
            step.outcome = "stopped" if outcome.stopped else "error" if outcome.execution.error else "ok"
            history.steps.add(step).add_snapshot(outcome.kept.id)


def _tasks(session: Session, cell: Cell, fields: Fields, labels: list[str], items: list[bytes]) -> list[Task]:
    count = len(labels)
    collect = tuple(fields.texts("collect", 100))
    if collect and not session.workspace.in_use:
        raise RequestRefused("--collect needs a workspace", "set `workspace` to add")
    if items and len(items) != count:
        raise RequestRefused("A fork needs one item for each clone.")
    keep = fields.flag("keep")
    if keep and count > MAX_KEPT:
        raise RequestRefused(f"--keep holds at most {MAX_KEPT} clones", "fork the best few again with --keep")
    code, target, timeout = fields.text("code", 1 << 20), fields.text("target"), fields.seconds("timeout")
    family = f"fork-{os.urandom(3).hex()}"
    return [
        Task(
            index,
            code,
            target,
            items[index] if items else None,
            timeout,
            keep=Ref(session.timeline.scope, "kept", f"{family}-{index}") if keep else None,
            collect=collect,
            cell=(cell.count, f"%%fork {labels[index] or f'clone {index}'}"),
        )
        for index in range(count)
    ]


@contextlib.asynccontextmanager
async def _source(session: Session, cell: Cell, name: str | None) -> AsyncIterator[Node]:
    """The snapshot that the clones start from."""
    store = session.runtime.store
    source = store.releasing(await snapshot_named(session, cell, name)) if name else session.frozen(cell)
    async with source as node:
        if not node.memory:
            raise RequestRefused(f"Snapshot {name} holds only a disk", "restore it, and fork from there")
        yield node


def _record(outcome: Outcome, kept: str | None) -> Json:
    execution = outcome.execution
    return {
        "error": execution.error and asdict(execution.error),
        "stdout": "".join(execution.stdout),
        "stderr": "".join(execution.stderr),
        "results": [output.data for output in execution.outputs],
        "seconds": outcome.seconds,
        "snapshot": kept,
    }
