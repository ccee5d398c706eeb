"""The host's side of the magics. A request is a hostile guest's: each field is checked here."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from zeish_kernel.base.fields import Fields
from zeish_kernel.base.sizes import format_size
from zeish_kernel.errors import RequestRefused
from zeish_kernel.kernel import history, origins
from zeish_kernel.kernel.cells import Cell
from zeish_kernel.kernel.message import Json
from zeish_kernel.link import Reply
from zeish_kernel.magics.views import machine as machine_view
from zeish_kernel.magics.views import markup, tree
from zeish_kernel.store import names
from zeish_kernel.store.records import Node

if TYPE_CHECKING:
    from zeish_kernel.kernel.kernel import Kernel


async def serve(kernel: Kernel, request: Reply) -> Reply | None:
    if not kernel.runtime.settings.magics:
        raise RequestRefused("Magics are off in this sandbox", "turn on the `magics` setting to allow them")
    cell = kernel.cells.current
    if not cell or not cell.exchange or cell.exchange.ended.is_set():
        raise RequestRefused(
            "This magic works only in a cell, not in a callback", "run it in a cell of its own"
        )
    fields = Fields(request.data)
    action = getattr(Magics(kernel, cell, request.blobs), f"do_{fields.text('op')}", None)
    if not action:
        raise RequestRefused("This host doesn't know that magic", "upgrade zeish-kernel")
    answer: Reply | None = await action(fields)
    return answer


def _shown(bundle: Json) -> Reply:
    return Reply({"show": bundle}, [])


class Magics:
    def __init__(self, kernel: Kernel, cell: Cell, blobs: list[bytes]) -> None:
        self._kernel = kernel
        self._timeline = kernel.timeline
        self._store = kernel.runtime.store
        self._cell = cell
        self._blobs = blobs
        self._began = time.monotonic()

    def _took(self) -> str:
        return f"{time.monotonic() - self._began:.2f} s"

    async def do_snapshot(self, fields: Fields) -> Reply:
        cell, name, message = self._cell, fields.optional("name"), fields.text("message")
        if history.lone_magic(cell.code)[:1] != ["%snapshot"] or cell.last_act:
            return _shown(await self._save(name, message, cell))

        async def save() -> None:
            await self._kernel.frontend.show(await self._save(name, message, None), cell.request)

        # Saved after its cell, a copy of the machine has no cell to leave, and so wakes sooner.
        cell.last_act = save
        return Reply({}, [])

    async def _save(self, name: str | None, message: str, cell: Cell | None) -> Json:
        name, node = await self._timeline.snapshot(name, message, cell)
        size = format_size(self._store.layers(node.memory)[-1].bytes + self._disk_growth(node))
        return markup.line("Saved", name, f"{size} of changes, {self._took()}")

    def _disk_growth(self, node: Node) -> int:
        changed = not node.parent or self._store.node(node.parent).disk != node.disk
        return self._store.layers(node.disk)[-1].bytes if changed else 0

    async def _went(self, verb: str, where: str) -> None:
        detail = f"{self._took()}, {'%redo' if verb == 'Went back' else '%undo'} returns"
        await self._kernel.frontend.show(markup.line(verb, where, detail), self._cell.request)

    async def do_restore(self, fields: Fields) -> None:
        name = fields.text("name")
        await self._timeline.restore(await self._timeline.resolve(name), self._cell)
        await self._went("Restored", name)

    async def do_undo(self, fields: Fields) -> None:
        await self._went(
            "Went back", _place(await self._timeline.undo(fields.whole("steps") or 1, self._cell))
        )

    async def do_redo(self, fields: Fields) -> None:
        await self._went("Went forward", _place(await self._timeline.redo(self._cell)))

    async def do_reset(self, fields: Fields) -> None:
        await self._timeline.restore(await origins.template(self._kernel.runtime), self._cell)
        await self._went("Reset", "to a fresh machine")

    async def do_snapshots(self, fields: Fields) -> Reply:
        await self._timeline.settle()
        entries = await asyncio.to_thread(names.entries, self._store, self._kernel.scope)
        here = names.nearest(self._store, self._kernel.session.machine.node.id, entries)
        return _shown(tree.bundle(entries, here, exact=here == self._timeline.history.current))

    async def do_remove(self, fields: Fields) -> Reply:
        await self._timeline.settle()
        name = fields.text("name")
        count = names.remove(self._store, self._kernel.scope, name)
        self._timeline.tidy()
        return _shown(markup.line("Removed", name, f"with its {count - 1} earlier" if count > 1 else ""))

    async def do_autosnapshot(self, fields: Fields) -> Reply:
        mode = fields.optional("mode") or self._timeline.mode
        if mode not in ("idle", "every", "off"):
            raise RequestRefused(f"{mode!r} is no mode of %autosnapshot", "use idle, every or off")
        self._timeline.mode = mode
        self._timeline.arm()
        return _shown(markup.line("Automatic snapshots:", mode))

    async def do_vm(self, fields: Fields) -> Reply:
        kernel = self._kernel
        usage = Fields((await kernel.session.machine.call("usage")).data)
        return _shown(
            machine_view.bundle(kernel.session.machine, usage, kernel.workspace, self._timeline.mode)
        )

    async def do_upload(self, fields: Fields) -> Reply:
        return await self._transfer(self._kernel.workspace.upload, fields)

    async def do_download(self, fields: Fields) -> Reply:
        return await self._transfer(self._kernel.workspace.download, fields)

    async def _transfer(self, move: Callable[..., Awaitable[str]], fields: Fields) -> Reply:
        async def work() -> str:
            return await move(self._kernel.session.machine, fields.text("path", 4096), self._kernel.cells.say)

        return _shown({"text/plain": await self._cell.interruptibly(work())})

    async def do_fork(self, fields: Fields) -> Reply:
        from zeish_kernel.magics import fork

        return await fork.fork(self._kernel, self._cell, fields, self._blobs)


def _place(node: Node) -> str:
    count = node.manifest.moment.count
    return f"to after cell [{count}]" if count else "to the kernel's start"
