"""The host's side of the magics. A request is a hostile guest's: each field is checked here."""

from __future__ import annotations

import time

from zeish_kernel.base.fields import Fields
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.text import Aside
from zeish_kernel.errors import RequestRefused
from zeish_kernel.kernel import magic_cells
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.session import Session
from zeish_kernel.link import Reply
from zeish_kernel.machine import home_usage
from zeish_kernel.magics import undo
from zeish_kernel.magics.lookup import snapshot_named
from zeish_kernel.magics.state import MagicsState
from zeish_kernel.magics.views import forward as forward_view
from zeish_kernel.magics.views import help as help_view
from zeish_kernel.magics.views import machine as machine_view
from zeish_kernel.magics.views import markup, resuming, steps, tree
from zeish_kernel.settings.traits import AUTOSNAPSHOT_MODES
from zeish_kernel.store import names
from zeish_kernel.store.records import Node, Ref


def _shown(bundle: Json) -> Reply:
    return Reply({"show": bundle}, [])


class Request:
    """One request of one cell. The guest's `op` names the `do_` method that serves it."""

    def __init__(self, magics: MagicsState, session: Session, cell: Cell, blobs: list[bytes]) -> None:
        self._magics = magics
        self._session = session
        self._timeline = session.timeline
        self._store = session.runtime.store
        self._cell = cell
        self._blobs = blobs
        self._began = time.monotonic()

    async def serve(self, request: Json) -> Reply | None:
        fields = Fields(request)
        action = getattr(self, f"do_{fields.text('op')}", None)
        if not action:
            raise RequestRefused("This host doesn't know that magic", "upgrade zeish-kernel")
        answer: Reply | None = await action(fields)
        return answer

    def _took(self) -> str:
        return f"{time.monotonic() - self._began:.2f} s"

    async def do_snapshot(self, fields: Fields) -> Reply:
        cell, store, scope = self._cell, self._store, self._timeline.scope
        name, message = fields.optional("name"), fields.text("message")
        name = await store.call(names.unused, store, scope) if name is None else names.check(name)
        if cell.step:
            await cell.interruptibly(self._session.workspace.catch_up(self._session.machine, both_ways=True))
        exact = not cell.step or magic_cells.ends_with_snapshot(cell.code)
        node = await self._session.snapshot(cell, [Ref(scope, "name", name)], message, exact=exact)
        size = format_size(await store.call(self._growth, node))
        return _shown(markup.line("Saved", name, f"{size} of changes, {self._took()}"))

    def _growth(self, node: Node) -> int:
        store = self._store
        disk_changed = not node.parent or store.node(node.parent).disk != node.disk
        return store.layers(node.memory)[-1].bytes + (
            store.layers(node.disk)[-1].bytes if disk_changed else 0
        )

    async def _went(self, verb: str, where: str) -> None:
        line = markup.line(verb, where, f"{self._took()}, %undo returns")
        await self._session.default.frontend.show(line, self._cell.request)

    async def do_restore(self, fields: Fields) -> None:
        name = fields.text("name")
        async with self._store.releasing(await snapshot_named(self._session, self._cell, name)) as node:
            await self._session.moves.restore(self._cell, node.id)
        await self._went("Restored", name)

    async def do_undo(self, fields: Fields) -> None:
        await undo.undo(self._session, self._cell, fields)

    async def do_redo(self, fields: Fields) -> None:
        await self._session.moves.redo(self._cell)
        await self._went("Went forward", f"to {steps.state(self._session.history.step_here)}")

    async def do_resume(self, fields: Fields) -> None:
        resumed = await self._session.resuming.resume(self._cell)
        await self._session.default.frontend.show(resuming.bundle(resumed, self._took()), self._cell.request)

    async def do_offer(self, fields: Fields) -> None:
        """Ahead of a kernel's first cell."""
        session, attended = self._session, self._session.autosnapshots.attended
        if (
            attended
            and not self._cell.in_kernel
            and (resumed := await session.resuming.resume_if_always(self._cell))
        ):
            session.runtime.notify(resuming.sentence(resumed))
        elif (offer := session.resuming.decline()) and attended:
            session.runtime.notify(Aside(resuming.offer(offer)))

    async def do_diff(self, fields: Fields) -> Reply:
        from zeish_kernel.magics import past

        return _shown(await past.diff(self._session, self._cell, fields))

    async def do_recover(self, fields: Fields) -> Reply:
        from zeish_kernel.magics import recover

        return Reply(await recover.recover(self._session, self._cell, fields), [])

    async def do_zeish(self, fields: Fields) -> Reply:
        return _shown(help_view.bundle())

    async def do_secrets(self, fields: Fields) -> Reply:
        return _shown(machine_view.secrets(self._session.runtime))

    async def do_reset(self, fields: Fields) -> None:
        await self._session.moves.reset(self._cell)
        await self._went("Reset", "to a fresh machine")

    async def do_snapshots(self, fields: Fields) -> Reply:
        entries = await self._timeline.entries()
        here = await self._store.call(names.nearest, self._store, self._session.machine.node.id, entries)
        return _shown(tree.bundle(entries, here, exact=here == self._timeline.history.current))

    async def do_remove(self, fields: Fields) -> Reply:
        name = fields.text("name")
        count = await self._timeline.remove(name)
        return _shown(markup.line("Removed", name, f"with its {count - 1} earlier" if count > 1 else ""))

    async def do_autosnapshot(self, fields: Fields) -> Reply:
        mode = fields.optional("mode") or self._session.autosnapshots.mode
        if mode not in AUTOSNAPSHOT_MODES:
            raise RequestRefused(f"{mode!r} is no mode of %autosnapshot", "use auto, idle, every or off")
        self._session.autosnapshots.set_mode(mode)
        return _shown(markup.line("Automatic snapshots:", mode))

    async def do_vm(self, fields: Fields) -> Reply:
        session = self._session
        usage = Fields((await session.machine.call("usage")).data)
        store = session.runtime.store
        home = await store.call(home_usage.measure, store, session.runtime.settings.store_limit)
        return _shown(machine_view.bundle(session, usage, home))

    async def do_keep(self, fields: Fields) -> Reply:
        from zeish_kernel.magics import keep

        return _shown(await self._cell.interruptibly(keep.keep(self._magics, self._session, fields)))

    async def do_forward(self, fields: Fields) -> Reply:
        port = fields.whole("port") or 0
        if not (ports := self._magics.ports):
            raise RequestRefused("%forward works only in a notebook", "use the SDK's `get_host`")
        if fields.flag("remove"):
            await ports.stop_forwarding(port)
            return _shown(markup.line("Stopped forwarding port", str(port)))
        return _shown(forward_view.bundle(port, *await ports.forward(port)))

    async def do_upload(self, fields: Fields) -> Reply:
        return await self._ask_workspace("upload", fields.text("path", 4096))

    async def do_download(self, fields: Fields) -> Reply:
        return await self._ask_workspace("download", fields.text("path", 4096))

    async def do_changes(self, fields: Fields) -> Reply:
        return await self._ask_workspace("changes", "--diff" * fields.flag("diff"))

    async def _ask_workspace(self, name: str, argument: str) -> Reply:
        session = self._session
        work = session.workspace.serve_magic(name, session.machine, argument, session.say)
        return _shown({"text/plain": await self._cell.interruptibly(work)})

    async def do_fork(self, fields: Fields) -> Reply:
        from zeish_kernel.magics import fork

        return await fork.fork(self._session, self._cell, fields, self._blobs)
