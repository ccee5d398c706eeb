"""Reading a sandbox's log, whether it runs, is paused or has just ended."""

from __future__ import annotations

from datetime import UTC, datetime

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.sandboxes.host import Host, handles
from zeish_kernel.sandboxes.log import MAX_ENTRIES


@handles(ops.GetLogs)
async def get(host: Host, operation: ops.GetLogs) -> list[r.LogEntry]:
    sandbox_id = operation.sandbox_id
    if sandbox_id not in host.boxes:
        if record := host.paused.get(sandbox_id):
            return record.log
        if log := host.last_logs.get(sandbox_id):
            return log
    box = host.box(sandbox_id)
    await box.log_traffic()
    cells = [step for step in box.session.history.steps if box.shut_down and step.kind == "cell"][
        -MAX_ENTRIES:
    ]
    ran = (
        r.LogEntry(datetime.fromtimestamp(step.began, UTC), "code", box.log.clean(step.code))
        for step in cells
    )
    return sorted([*box.log.entries, *ran], key=lambda entry: entry.timestamp)
