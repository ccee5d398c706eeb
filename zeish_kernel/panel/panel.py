"""Answers the panel. Nothing here waits for the guest's Python, and only `do_status` for its machine."""

from __future__ import annotations

import asyncio
import contextlib
import os
from dataclasses import asdict

from zeish_kernel.base import drivers
from zeish_kernel.base.fields import Fields
from zeish_kernel.base.race import first
from zeish_kernel.cluster.kept import whole
from zeish_kernel.errors import MachineError, RequestRefused, SnapshotNotFound
from zeish_kernel.inspection import differences
from zeish_kernel.inspection.inventories import Inventories
from zeish_kernel.inspection.inventory import Variable
from zeish_kernel.kernel.cache import Source
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine import choice
from zeish_kernel.magics.views import help as help_view
from zeish_kernel.magics.views import resuming
from zeish_kernel.magics.views import steps as words
from zeish_kernel.panel import rows
from zeish_kernel.panel.branches import Branches
from zeish_kernel.panel.moves import Moves
from zeish_kernel.panel.rows import Row
from zeish_kernel.store import names
from zeish_kernel.store.records import Ref

_WATCH_SECONDS = 20
_USAGE_SECONDS = 2


class Panel:
    """A request's `op` names the `do_` method that serves it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._timeline = session.timeline
        self._store = session.runtime.store
        self._inventories = Inventories(session.runtime, session.workspace)
        self._moves = Moves(session)
        self._branches = Branches(session)
        self._stamp: object = None
        self._reading = asyncio.Lock()
        self._version, self._changed = os.urandom(6).hex(), asyncio.Event()
        self._timeline.watchers.append(self._change)

    def _change(self) -> None:
        self._changed.set()
        self._version, self._changed = os.urandom(6).hex(), asyncio.Event()

    async def serve(self, request: Json) -> Json:
        fields = Fields(request)
        if not (action := getattr(self, f"do_{fields.text('op')}", None)):
            raise RequestRefused("This kernel's host doesn't know that request", "upgrade zeish-kernel there")
        if not self._session.runtime.settings.magics:
            raise RequestRefused("Snapshots are off in this kernel", "turn on the `magics` setting")
        await self._session.default.started()
        answer: Json | None = await action(fields)
        return answer or {}

    async def _rows(self) -> tuple[dict[str, Row], str]:
        store, scope = self._store, self._timeline.scope
        entries, kept = await store.call(lambda: (names.entries(store, scope), names.reachable(store, scope)))
        kept.add(self._session.runtime.settings.snapshot)
        return rows.build(self._timeline.history, entries, kept, await self._branches.steps())

    async def _settled_rows(self) -> dict[str, Row]:
        await self._timeline.settle()
        return (await self._rows())[0]

    @staticmethod
    def _find(listed: dict[str, Row], step: str) -> Row:
        if step not in listed:
            raise SnapshotNotFound("That step is no longer in the history", "pick another")
        return listed[step]

    async def _row(self, fields: Fields) -> Row:
        return self._find(await self._settled_rows(), fields.text("step"))

    @staticmethod
    def _snapshot(row: Row) -> str:
        if not row.snapshot:
            raise SnapshotNotFound(
                f"There is no snapshot from {words.state(row.step)}", "pick a step that has one"
            )
        return row.snapshot

    async def _follow_branches(self) -> None:
        self._stamp = await self._branches.until_changed(self._stamp)
        self._change()

    async def do_watch(self, fields: Fields) -> Json:
        """The timeline, once it differs from the `version` that the client has, or after a while."""
        if fields.optional("version") == self._version:
            await first(self._changed.wait(), self._follow_branches(), asyncio.sleep(_WATCH_SECONDS))
        await self._moves.resume_if_always()
        self._stamp = self._stamp or await self._branches.until_changed(None)
        version, history, offer = self._version, self._timeline.history, self._session.resuming.offer
        listed, here = await self._rows()
        return {
            "version": version,
            "steps": [row.summary() for row in listed.values()],
            "here": here,
            "can_undo": bool(history.past),
            "can_redo": bool(history.future),
            "autosnapshot": self._session.autosnapshots.mode,
            "offer": offer
            and {"time": offer.ending.time, "where": resuming.where(offer), "kept": bool(offer.place)},
        }

    async def do_status(self, fields: Fields) -> Json:
        self._session.default.frontend.has_status_bar = True
        if not self._session.running:
            return {}
        machine, used = self._session.machine, None
        with contextlib.suppress(MachineError, RequestRefused):
            used = Fields((await machine.call("usage", seconds=_USAGE_SECONDS)).data).whole("memory_used")
        vmm = machine.platform.vmm
        return {
            "vmm": drivers.title(vmm.name),
            "vmm_version": choice.describe(vmm),
            "emulated": drivers.is_emulated(vmm.name),
            "memory": machine.platform.hardware.memory,
            "memory_used": used,
            "asleep": self._session.sleep.is_asleep,
        }

    async def do_help(self, fields: Fields) -> Json:
        return {"introduction": help_view.INTRODUCTION, "magics": help_view.MAGICS}

    async def do_code(self, fields: Fields) -> Json:
        row = await self._row(fields)
        return {
            "code": row.step.code,
            "message": row.entries[0].node.manifest.moment.message if row.entries else "",
        }

    async def do_output(self, fields: Fields) -> Json:
        """What a step has shown. With a running one's `version`, `outputs` comes only if there is more."""
        outputs, step = self._session.outputs, self._timeline.history.steps.get(fields.text("step"))
        if not step or step.branch:
            return await self._branches.output(fields.text("step"))
        running = outputs.running(step.id)
        state = {
            "count": step.count,
            "running": bool(running) or step.outcome == "running",
            "version": running.version if running else 0,
        }
        if running and fields.whole("version") == running.version:
            return state
        return {**state, **(await outputs.of(step.repeats or step.id) or {})}

    async def do_search(self, fields: Fields) -> Json:
        """By code or name; and by variable, among the snapshots that have been looked into."""
        text, (listed, _) = fields.text("text").casefold(), await self._rows()
        known = self._inventories.known

        def variables(row: Row | None) -> dict[str, Variable]:
            read = (known[snapshot] for snapshot in (row.step.snapshots if row else ()) if snapshot in known)
            return next((inventory.variables for inventory in read), {})

        def changes_variable(row: Row) -> bool:
            named = {name: one for name, one in variables(row).items() if text in name.casefold()}
            return bool(named) and any(
                variables(_base(listed, row)).get(name) != one for name, one in named.items()
            )

        return {
            "steps": [
                step
                for step, row in listed.items()
                if any(text in part.casefold() for part in (row.step.code, *row.names))
                or changes_variable(row)
            ]
        }

    async def do_inspect(self, fields: Fields) -> Json:
        """A step's variables, and what changed since the last step before it that has a snapshot."""
        listed = await self._settled_rows()
        row = self._find(listed, fields.text("step"))
        base = _base(listed, row)
        async with self._reading:
            found, *before = await self._inventories.of(*map(self._snapshot, filter(None, [row, base])))
        return {
            "variables": [
                {"name": name, "type": one.type, "shape": one.shape, "preview": one.preview}
                for name, one in sorted(found.variables.items())
            ],
            "since": base and base.step.id,
            "changes": asdict(differences.between(before[0], found)) if before else None,
        }

    async def do_compare(self, fields: Fields) -> Json:
        """With no `older`, the present is compared with `newer`."""
        listed, older = await self._settled_rows(), fields.optional("older")
        newer = self._snapshot(self._find(listed, fields.text("newer")))
        snapshots = (
            self._snapshot(self._find(listed, older)) if older else await self._session.save_present(),
            newer,
        )
        async with self._reading:
            return asdict(differences.between(*await self._inventories.of(*snapshots)))

    async def do_name(self, fields: Fields) -> Json | None:
        """A name that another step has moves only with the user's consent."""
        listed, name = await self._settled_rows(), names.check(fields.text("name"))
        row = self._find(listed, fields.text("step"))
        other = next((one for one in listed.values() if name in one.names and one is not row), None)
        if other and not fields.flag("move"):
            return {
                "asks": "move",
                "text": f"It names the state {words.state(other.step)}, which becomes {name}~1.",
            }
        if row.snapshot:
            async with self._store.releasing(
                await self._store.acquire(self._store.pin, row.snapshot)
            ) as node:
                await self._store.call(
                    names.add, self._store, Ref(self._timeline.scope, "name", name), node.id
                )
            self._timeline.tidy()
        elif not self._session.default.current and self._session.history.step_here is row.step:
            await self._session.snapshot(Turn.WAIT, [Ref(self._timeline.scope, "name", name)])
        else:
            self._snapshot(row)
        return None

    async def do_delete(self, fields: Fields) -> None:
        nodes = [entry.node.id for entry in (await self._row(fields)).entries]
        await self._store.call(names.remove_nodes, self._store, self._timeline.scope, nodes)
        self._timeline.tidy()

    async def do_cells(self, fields: Fields) -> Json:
        """Those by which a clone of the notebook reached a step, but for the ones that failed."""
        return {"cells": await self._branches.cells(fields.text("step"))}

    async def do_delete_branch(self, fields: Fields) -> None:
        await self._branches.delete(fields.text("branch"))

    async def do_share(self, fields: Fields) -> Json:
        """A ticket, with which another notebook's kernel can start from a step once."""
        row, ticket = await self._row(fields), os.urandom(16).hex()
        is_here = not row.snapshot and self._session.history.step_here is row.step
        snapshot = await self._session.save_present() if is_here else self._snapshot(row)
        await self._store.call(self._store.set_note, f"ticket {ticket}", snapshot)
        return {"ticket": ticket}

    async def do_start_from(self, fields: Fields) -> Json:
        store, key = self._store, f"ticket {fields.text('ticket')}"
        if not (snapshot := await store.call(store.note, key)):
            raise SnapshotNotFound("That step isn't on this kernel's host", "choose the same kernel for both")
        await store.call(store.set_note, key, None)
        node = await whole(self._session.runtime, await store.acquire(store.pin, snapshot))
        async with store.releasing(node):
            await store.call(names.add, store, Ref(self._timeline.scope, "name", "start"), node.id)
            await self._moves.start_from(node)
        return {"done": "The kernel has that step's state. `%restore start` comes back to it."}

    async def do_fork(self, fields: Fields) -> Json:
        if not (table := await self._timeline.files.read(f"fork {fields.text('fork')}")):
            raise RequestRefused("That fork's results are no longer kept.")
        return dict(table)

    async def do_resume(self, fields: Fields) -> Json:
        return await self._moves.resume(fields)

    async def do_decline(self, fields: Fields) -> None:
        self._session.resuming.decline()

    async def do_skip(self, fields: Fields) -> Json:
        """Go to the state before the first of the notebook's `cells` that must run."""
        cells = [
            Source(cell.text("code", 1 << 24), cell.each("tags", str), cell.text("id", 100))
            for cell in map(Fields, fields.each("cells", dict))
        ]
        return await self._moves.skip(cells, fields)

    async def do_undo(self, fields: Fields) -> Json:
        return await self._moves.back(lambda history, kept: history.route_back(1, kept), fields)

    async def do_redo(self, fields: Fields) -> Json:
        return await self._moves.redo(fields)

    async def do_rewind(self, fields: Fields) -> Json:
        """Undo all that has followed a step."""
        step = (await self._row(fields)).step
        return await self._moves.back(
            lambda history, kept: history.route_to(step.id, words.state(step), kept), fields
        )

    async def do_restore(self, fields: Fields) -> Json:
        """Go to a step, or to the snapshot of a `name`."""
        if name := fields.optional("name"):
            return await self._moves.restore(await self._timeline.resolve(name), fields)
        if not (row := await self._row(fields)).snapshot and not row.step.branch:
            return await self.do_rewind(fields)
        snapshot = self._snapshot(row)
        await self._branches.take_in(row.step.id)
        return await self._moves.restore(await self._store.acquire(self._store.pin, snapshot), fields)


def _base(listed: dict[str, Row], row: Row) -> Row | None:
    """The nearest that it rests on and that has a snapshot."""
    while row.parent and row.step.kind != "start":
        if (row := listed[row.parent]).snapshot:
            return row
    return None
