"""Takes one cell through its states, once it has its turn."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import MachineError
from zeish_kernel.kernel.cell import Cell, CellHooks, Interrupted, State
from zeish_kernel.kernel.frontend import Frontend
from zeish_kernel.kernel.kernel import Kernel, KernelExited, PendingRequest
from zeish_kernel.kernel.kernel_slot import KernelSlot
from zeish_kernel.kernel.message import Message, silent_request

GO_ON = "go on in a new Python, which has the files but not the variables"
_EXIT_SECONDS = 10


class CellRunner:
    def __init__(
        self,
        slot: KernelSlot,
        hooks: CellHooks,
        frontend: Frontend,
        on_lost: Callable[[MachineError], None] | None,
    ) -> None:
        """With `on_lost`, which hears of it, a cell goes to the next kernel if its own died as it arrived."""
        self._on_lost = on_lost
        self._slot = slot
        self._hooks = hooks
        self._frontend = frontend

    async def run(self, cell: Cell) -> Message:
        """The cell's reply. What this raises is the cell's error."""
        try:
            if await self._hooks.instead(cell):
                return cell.ok_reply()
            kernel, pending = await self._send(cell)
            if self._on_lost and pending.unread and isinstance(exited := kernel.ended.result(), KernelExited):
                self._slot.notice_exit()
                cell.state = State.PREPARING
                self._on_lost(exited)
                kernel, pending = await self._send(cell)
            return await self._finish(cell, kernel, pending)
        finally:
            self._hooks.ended(cell)

    async def _kernel(self, cell: Cell) -> Kernel:
        # The start outlasts an interrupt, or cells with a short timeout would never get a kernel.
        kernel = self._slot.kernel or await cell.interruptibly(self._slot.get(for_cell=True))
        self._slot.cell_began()
        return kernel

    async def _send(self, cell: Cell) -> tuple[Kernel, PendingRequest]:
        """Have a kernel run the cell, and wait until it has ended it, or has itself ended."""
        kernel = await self._kernel(cell)
        await cell.interruptibly(self._prepare(cell, kernel))
        cell.state = State.RUNNING
        if cell.around:  # a kernel takes its requests in order, so this needs no wait
            kernel.begin("shell", silent_request(cell.around[0]))
        sent = replace(cell.request, content={**cell.request.content, "stop_on_error": False})
        pending = cell.pending = kernel.begin("shell", cell.request, sent_as=sent)
        await pending.replied.wait()
        await self._answer_early(cell, pending)
        await pending.ended.wait()
        if cell.around and cell.around[1]:
            await kernel.begin("shell", silent_request(cell.around[1])).ended.wait()
        await cell.let_magic_finish()
        if pending.asks_to_exit:
            await self._see_out(cell, kernel)
        return kernel, pending

    async def _prepare(self, cell: Cell, kernel: Kernel) -> None:
        await kernel.caught_up()
        await self._hooks.before(cell)

    async def _answer_early(self, cell: Cell, pending: PendingRequest) -> None:
        """With nothing left to do for a cell, its reply goes ahead of its idle, as ipykernel's own does."""
        reply = pending.reply
        if pending.ended.is_set() or not reply or reply.content.get("status") != "ok" or pending.asks_to_exit:
            return
        if not self._hooks.has_work_after(cell):
            cell.answered = True
            await self._frontend.emit("shell", reply)

    async def _see_out(self, cell: Cell, kernel: Kernel) -> None:
        """After `exit()` no cell may go to that kernel, even if a thread of the user's keeps its process alive."""
        with contextlib.suppress(Interrupted):
            await cell.interruptibly(asyncio.wait([kernel.ended], timeout=patience(_EXIT_SECONDS)))
        if not kernel.ended.done():
            exited = KernelExited("The kernel's Python was told to exit, and had to be killed.")
            await self._slot.kill(exited)

    async def _finish(self, cell: Cell, kernel: Kernel, pending: PendingRequest) -> Message:
        self._slot.notice_exit()
        if cell.state is State.REPLACED:
            if cell.stopped_by:
                raise cell.stopped_by
            return cell.ok_reply()
        cell.state, reply = State.FINISHING, pending.reply
        if not kernel.ended.done():
            if not reply:
                raise Interrupted(
                    "The kernel gave no reply, as when a cell is interrupted just as it begins or ends."
                )
            await self._hooks.after(cell, reply)
            return reply
        ended: MachineError = kernel.ended.result()
        if isinstance(ended, KernelExited):
            await self._hooks.after(cell, None)
            if not cell.answered:
                raise ended.with_cure(GO_ON)
        if reply:
            return reply
        raise ended
