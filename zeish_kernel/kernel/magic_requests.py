"""Takes a magic's request to whoever serves it: from a running cell, or from the text of one that needs no Python."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from zeish_kernel.base.fields import field_of
from zeish_kernel.base.tasks import Tasks, as_error
from zeish_kernel.errors import RequestRefused, ZeishError
from zeish_kernel.kernel import magic_cells
from zeish_kernel.kernel.cell import Cell, State
from zeish_kernel.kernel.context import Context
from zeish_kernel.kernel.machine_slot import MachineSlot
from zeish_kernel.kernel.resuming import Resuming
from zeish_kernel.link import Reply
from zeish_kernel.runtime import Runtime
from zeish_kernel.workspace import Workspace


class MagicRequests:
    def __init__(
        self,
        runtime: Runtime,
        context: Context,
        machines: MachineSlot,
        workspace: Workspace,
        resuming: Resuming,
        tasks: Tasks,
        magics: Callable[[Cell, Reply], Awaitable[Reply | None]],
    ) -> None:
        """`tasks` are the session's."""
        self._runtime = runtime
        self._context = context
        self._machines = machines
        self._workspace = workspace
        self._resuming = resuming
        self._tasks = tasks
        self._magics = magics

    async def serve(self, request: Reply) -> Reply | None:
        """On a task of the session's, since the machine that asks may be the one to go."""
        cell = self._context.current
        if not self._runtime.settings.magics:
            raise RequestRefused(
                "Magics are off in this sandbox", "turn on the `magics` setting to allow them"
            )
        if not cell or not cell.in_kernel:
            raise RequestRefused(
                "This magic works only in a cell, not in a callback", "run it in a cell of its own"
            )
        cell.doubt = Cell.USES_MAGIC

        async def carry_out() -> Reply | ZeishError | None:
            async with cell.serving:
                if not cell.in_kernel:  # as when someone else's move came first
                    return RequestRefused("This magic's cell has ended")
                try:
                    return await self._magics(cell, request)
                except Exception as failure:
                    error = as_error(failure)
                    if cell.state is State.REPLACED:  # no guest is left to raise it
                        cell.stopped_by = cell.stopped_by or error
                    return error

        if isinstance(answer := await asyncio.shield(self._tasks.spawn(carry_out())), ZeishError):
            raise answer
        return answer

    async def instead(self, cell: Cell) -> bool:
        """Ahead of each cell. Returns whether the host has carried it out."""
        if (
            self._resuming.offer
            and not cell.silent
            and magic_cells.host_request(cell.code) != {"op": "resume"}
        ):
            await self._magics(cell, Reply({"op": "offer"}, []))
        return await self._serve_lone_magic(cell)

    async def _serve_lone_magic(self, cell: Cell) -> bool:
        """It needs no Python, so it works when none starts, and leaves no cell for a copy to wake in."""
        request = magic_cells.host_request(cell.code)
        if not request or not self._runtime.settings.magics:
            return False
        await self._context.number(cell)
        if request["op"] == "snapshot":  # it holds the host's latest files, as after any cell
            await cell.interruptibly(self._context.hooks.before(cell))
            await self._workspace.sync(self._machines.current.machine, self._context.say, no_files=True)
        cell.state = State.RUNNING
        if answer := await self._magics(cell, Reply(request, [])):
            await self._context.frontend.show(field_of(answer.data, "show"), cell.request)
            cell.state = State.FINISHING
        return True
