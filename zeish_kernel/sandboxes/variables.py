"""Listing a sandbox's variables."""

from __future__ import annotations

import asyncio

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException, TimeoutException
from zeish_kernel.base.deadlines import patience
from zeish_kernel.inspection import inventory
from zeish_kernel.inspection.reader import Reader
from zeish_kernel.sandboxes.host import Host, handles


@handles(ops.ListVariables)
async def list_variables(host: Host, operation: ops.ListVariables) -> list[r.Variable]:
    session = host.box(operation.sandbox_id).live
    if session.contexts.language_of("default") != "python":
        raise InvalidArgumentException("Only Python's variables can be listed", "ask for them in a cell")
    try:
        async with asyncio.timeout(patience(60)), session.default.between_cells():
            reader = Reader(session.guest, await session.default.slot.get(for_cell=True))
            found = inventory.variables(await reader.ask("variables", {"checksums": False}))
    except TimeoutError:
        raise TimeoutException("A cell is still running", "wait for it, or restart its context") from None
    return [r.Variable(name, one.type, one.shape, one.preview) for name, one in found.items()]
