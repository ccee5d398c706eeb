"""A sandbox's use of CPU, memory and disk: now, and over the last hour."""

from __future__ import annotations

import asyncio
import contextlib
import math
from dataclasses import dataclass
from datetime import UTC, datetime

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.errors import ZeishError
from zeish_kernel.sandboxes.box import Box, checked
from zeish_kernel.sandboxes.host import Host, handles

_SECONDS = 5


@dataclass
class _Usage:
    memory_used: int
    memory_total: int
    disk_used: int
    disk_total: int
    cpu_ticks: int
    cpu_idle_ticks: int
    memory_cached: int = 0


async def _read(box: Box, reader: str) -> r.SandboxMetrics:
    use: _Usage = checked(_Usage, (await box.machine.call("usage")).data)
    before = box.meter.ticks.get(reader, (0, 0))
    total, idle = use.cpu_ticks - before[0], use.cpu_idle_ticks - before[1]
    box.meter.ticks[reader] = use.cpu_ticks, use.cpu_idle_ticks
    busy = round(100 * (total - idle) / total, 1) if 0 <= idle < total else 0.0
    sizes = use.disk_total, use.disk_used, use.memory_total, use.memory_used
    return r.SandboxMetrics(box.info.cpu_count, busy, *sizes, datetime.now(UTC), use.memory_cached)


async def _sample(box: Box) -> None:
    with contextlib.suppress(ZeishError):  # a machine that is dead or stuck leaves a gap
        box.meter.readings.append(await _read(box, "history"))


def keep_sampling(host: Host, box: Box) -> None:
    async def sample() -> None:
        while host.boxes.get(box.info.sandbox_id) is box and not host.stopping:
            await asyncio.sleep(_SECONDS)
            await _sample(box)

    box.meter.sampling = box.meter.sampling or host.tasks.spawn(sample())


@handles(ops.GetMetrics)
async def get(host: Host, operation: ops.GetMetrics) -> r.SandboxMetrics:
    return await _read(host.box(operation.sandbox_id), "now")


@handles(ops.ListMetrics)
async def history(host: Host, operation: ops.ListMetrics) -> list[r.SandboxMetrics]:
    if host.paused.get(operation.sandbox_id):
        return []
    box = host.box(operation.sandbox_id)
    keep_sampling(host, box)
    if not box.meter.readings:
        await _sample(box)
    start, end = operation.start or 0, math.inf if operation.end is None else operation.end
    return [one for one in box.meter.readings if start <= one.timestamp.timestamp() <= end]
