"""Finds a session's first machine: what its predecessor left, a snapshot, a spare or the template."""

from __future__ import annotations

import asyncio
import time

from zeish_kernel.base.tasks import log
from zeish_kernel.errors import MachineError
from zeish_kernel.kernel import handover, origins, templates, unsent
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.spares import Spares
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Node
from zeish_kernel.workspace import Workspace


class FirstMachine:
    """It sets the timeline's history to match."""

    def __init__(self, runtime: Runtime, workspace: Workspace, timeline: Timeline) -> None:
        self.inherited = False
        """A session with the same key has left something."""
        self.template: Node | None = None
        """The one that it is a copy of."""
        self.began = time.time()
        self._runtime = runtime
        self._workspace = workspace
        self._timeline = timeline

    async def resume(self, key: str) -> Guest | None:
        runtime, store, timeline = self._runtime, self._runtime.store, self._timeline
        node, note = await asyncio.to_thread(handover.receive, store, key)
        self.inherited = bool(node or note)
        if note:
            timeline.history = History.loads(note.history)
            if note.last_words:
                runtime.notify(f"This kernel has been restarted. {note.last_words}")
        if self.inherited:
            timeline.variables_lost()
        guest = None
        if node:
            async with store.releasing(node):
                await unsent.bring_out(runtime, self._workspace, timeline.scope, but_for=node)
                guest = await handover.resume(runtime, self._workspace, node, note, timeline.scope)
        if node and guest:
            async with origins.stopped_on_error(guest):
                await store.call(unsent.drop, store, timeline.scope, node)
                if note and note.files_due:
                    await self._workspace.sync(guest.machine)
        elif key:
            await unsent.bring_out(runtime, self._workspace, timeline.scope)
        return guest

    async def load(self, origin: Node | None, boot: bool, spares: Spares | None) -> Guest:
        runtime, store, history = self._runtime, self._runtime.store, self._timeline.history

        async def start(node: Node, spare: Guest | None = None) -> Guest:
            if boot or not node.memory:
                guest = await origins.boot(runtime, self._workspace, node)
            else:
                reason, extra = ("start", {"reason": "clone"}) if origin else ("new", {})
                guest = await origins.load(runtime, self._workspace, node, reason, extra, started=spare)
            if not self.inherited:
                history.saved(node.id)
            else:  # the old disk is gone, so this state doesn't follow from the last
                history.here = history.place_of(node)
            return guest

        async def start_new(template: Node) -> Guest:
            self.template = template
            if spares and runtime.settings.spares:
                try:
                    if spare := await spares.claim(runtime, template):
                        return await start(template, spare)
                except MachineError as error:  # no reason to think that the template is at fault
                    log.warning("A spare has died, so a new machine is started. %s", error)
            return await start(template)

        if not (saved := origin.id if origin else runtime.settings.snapshot):
            return await templates.from_template(runtime, start_new)
        async with store.releasing(await store.acquire(store.pin, saved)) as node:
            return await start(node)
