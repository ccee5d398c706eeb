"""The panel's view of what clones of this notebook do in other processes."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.steps import Step, Steps
from zeish_kernel.store import branches

_POLL_SECONDS = 0.5


class Branches:
    def __init__(self, session: Session) -> None:
        self._session, self._store, self._timeline = session, session.runtime.store, session.timeline
        self._stamp: object = None
        self._steps: list[Step] = []

    async def _stamp_now(self) -> object:
        return await self._store.call(branches.stamp, self._store, self._timeline.scope)

    async def until_changed(self, since: object) -> object:
        while (now := await self._stamp_now()) == since:
            await asyncio.sleep(_POLL_SECONDS)
        return now

    async def steps(self) -> list[Step]:
        """Oldest first. One that began in a copy of a snapshot follows that snapshot's step."""
        if (stamp := await self._stamp_now()) != self._stamp or any(
            s.outcome == "running" for s in self._steps
        ):
            rows = await self._store.call(branches.listing, self._store, self._timeline.scope)
            self._stamp, self._steps = (
                stamp,
                sorted((Step(**row) for row in rows), key=lambda step: step.began),
            )
        holders = {
            one: step.id for step in (*self._timeline.history.steps, *self._steps) for one in step.snapshots
        }
        return [
            step if step.parent else replace(step, parent=holders.get(step.before or ""))
            for step in self._steps
        ]

    async def _line(self, newest: str) -> list[Step]:
        """Those of any branch that lead to one, oldest first."""
        tree = Steps()
        for step in await self.steps():
            tree.add(step)
        return list(tree.branch(newest))[::-1]

    async def take_in(self, newest: str) -> None:
        """Before the kernel goes there. They are then a part of its own past, whatever becomes of their branch."""
        own = self._timeline.history.steps
        for step in await self._line(newest):
            if not own.get(step.id):
                own.add(replace(step, snapshots=[*step.snapshots]))

    async def output(self, step: str) -> Json:
        """It is screened even for a kernel whose own outputs are trusted."""
        kept = await branches.outputs(self._store, self._timeline.scope).read(f"output {step}")
        return {"running": False, "version": 0, "count": 0, **(kept or {}), "foreign": True}

    async def cells(self, newest: str) -> list[str]:
        return [
            step.code for step in await self._line(newest) if step.kind == "cell" and step.outcome == "ok"
        ]

    async def delete(self, name: str) -> None:
        if not any(step.branch == name for step in await self.steps()):
            raise SnapshotNotFound("That branch has been deleted already.")
        for notebook in await self._store.call(branches.notebooks, self._store, self._timeline.scope, name):
            await self._session.workspace.discard_branch(notebook, name)
        await self._store.call(branches.remove, self._store, self._timeline.scope, name)
        self._timeline.tidy()
