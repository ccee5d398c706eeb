"""The host's side of `%%fork`."""

from __future__ import annotations

import asyncio
import os
from dataclasses import asdict
from typing import TYPE_CHECKING

from zeish_guest import wire
from zeish_kernel.base.fields import Fields
from zeish_kernel.cluster import placement
from zeish_kernel.errors import RequestRefused
from zeish_kernel.fork import pool
from zeish_kernel.fork.clone import Outcome, Task
from zeish_kernel.kernel.cells import Cell
from zeish_kernel.kernel.message import Json
from zeish_kernel.link import Reply
from zeish_kernel.magics.fork_display import ForkDisplay
from zeish_kernel.store.gc import MAX_KEPT
from zeish_kernel.store.records import Node, Ref

if TYPE_CHECKING:
    from zeish_kernel.kernel.kernel import Kernel


async def fork(kernel: Kernel, cell: Cell, fields: Fields, items: list[bytes]) -> Reply:
    """`items` are pickled, and come only with `--from`: otherwise the snapshot holds them."""
    runtime, store = kernel.runtime, kernel.runtime.store
    labels, into = fields.texts("labels", pool.MAX_TASKS), fields.text("into")
    jobs, place = fields.whole("jobs"), fields.optional("on")
    tasks = _tasks(kernel, fields, len(labels), items)
    if place == "ray" and not fields.optional("source"):
        await cell.interruptibly(kernel.workspace.complete(kernel.session.machine))
    interrupted = asyncio.Event()
    cell.on_interrupt = interrupted.set
    try:
        node = await _source(kernel, cell, fields.optional("source"))
        try:
            async with placement.runner_on(
                place, runtime, kernel.workspace, node, interrupted=interrupted, say=kernel.cells.say
            ) as runner:
                display = ForkDisplay(kernel.frontend, cell.request, labels)
                await display.open()
                outcomes = await pool.run_all(
                    runner, tasks, jobs=jobs, watcher=display, interrupted=interrupted
                )
        finally:
            store.unpin(node)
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
    kernel.timeline.tidy()
    while runtime.notices:
        await kernel.frontend.say(runtime.notices.pop(0), cell.request)
    await display.close(outcomes, kept, into)
    return Reply({"records": records, "interrupted": interrupted.is_set()}, values)


def _tasks(kernel: Kernel, fields: Fields, count: int, items: list[bytes]) -> list[Task]:
    collect = tuple(fields.texts("collect", 100))
    if collect and kernel.runtime.settings.workspace == "none":
        raise RequestRefused("--collect needs a workspace", "set `workspace` to copy or sync")
    if items and len(items) != count:
        raise RequestRefused("A fork needs one item for each clone.")
    keep = fields.flag("keep")
    if keep:
        kernel.timeline.check_quota()
        if count > MAX_KEPT:
            raise RequestRefused(
                f"--keep holds at most {MAX_KEPT} clones", "fork the best few again with --keep"
            )
    code, target, timeout = fields.text("code", 1 << 20), fields.text("target"), fields.seconds("timeout")
    family = f"fork-{os.urandom(3).hex()}"
    return [
        Task(
            index,
            code,
            target,
            items[index] if items else None,
            timeout,
            keep=Ref(kernel.scope, "kept", f"{family}-{index}") if keep else None,
            collect=collect,
        )
        for index in range(count)
    ]


async def _source(kernel: Kernel, cell: Cell, name: str | None) -> Node:
    """The pinned snapshot that the clones start from."""
    store = kernel.runtime.store
    if name is None:
        return store.pin((await kernel.timeline.save([], cell=cell)).id)
    node = await kernel.timeline.resolve(name)
    if not node.memory:
        store.unpin(node)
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
