"""The host's side of `%%fork`."""

from __future__ import annotations

import asyncio
import os
import time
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
from zeish_kernel.magics.waiting import others_without_envs
from zeish_kernel.store.gc import MAX_KEPT
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.workspace import reports

_TABLES_KEPT = 20


async def fork(session: Session, cell: Cell, fields: Fields, items: list[bytes]) -> Reply:
    """`items` are pickled, and come only with `--from`: otherwise the snapshot holds them."""
    runtime, store = session.runtime, session.runtime.store
    labels, into = fields.texts("labels", pool.MAX_TASKS), fields.text("into")
    jobs, place = fields.whole("jobs"), fields.optional("on")
    tasks = _tasks(session, cell, fields, labels, items)
    if fields.flag("keep"):
        await session.timeline.check_quota()
    if place == "ray" and not fields.optional("source"):
        await cell.interruptibly(session.workspace.complete(session.machine))
    interrupted = asyncio.Event()
    cell.on_interrupt = interrupted.set
    try:
        node = await _source(session, cell, fields.optional("source"))
        clones = placement.runner_on(
            place,
            runtime,
            session.workspace,
            node,
            len(tasks),
            interrupted=interrupted,
            say=session.default.say,
        )
        async with store.releasing(node), clones as runner:
            display = ForkDisplay(session.default.frontend, cell.request, labels)
            began = time.monotonic()
            async with display.live():
                outcomes = await pool.run_all(
                    runner, tasks, jobs=jobs, watcher=display, interrupted=interrupted
                )
    finally:
        cell.on_interrupt = None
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
    if written := {name for outcome in outcomes for name in outcome.uncollected}:
        runtime.notify(
            f"Not copied out of the clones: {reports.some(written)}. `--collect GLOB` saves such files."
        )
    while runtime.notices:
        await session.default.frontend.say(runtime.notices.pop(0), cell.request)
    table = view.Table.of(labels, outcomes, kept, into, time.monotonic() - began)
    session.fork_tables = dict(
        [*list(session.fork_tables.items())[1 - _TABLES_KEPT :], (display.id, asdict(table))]
    )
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


async def _source(session: Session, cell: Cell, name: str | None) -> Node:
    """The pinned snapshot that the clones start from."""
    store = session.runtime.store
    if name is None:
        async with others_without_envs(session, cell):
            return await store.acquire(store.pin, (await session.timeline.save([])).id)
    node = await snapshot_named(session, cell, name)
    if not node.memory:
        await store.call(store.unpin, node)
        raise RequestRefused(f"Snapshot {name} holds only a disk", "restore it, and fork from there")
    return node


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
